"""Draw a call of the expert layer from a seed, and make its tensors."""

from __future__ import annotations

import dataclasses
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from ..activations import ClampedSwiGLU
from ..weights import QuantizedWeights, quantize
from ..weights.quantized import FormatName
from ..weights.schemes import InputRounding

Tensors = dict[str, Any]
"""By name. The matrices may be `QuantizedWeights`, and all else is a `Tensor`."""


class Options(TypedDict, total=False):
    """Of `quantize`."""

    block: tuple[int, int]
    group_size: int
    zero_points: bool
    quantize_input: InputRounding


class Scheme(NamedTuple):
    format: FormatName | None
    options: Options
    unit: int
    """The inputs are a multiple of this."""
    share: int
    """How often it is drawn."""
    has_narrow_scales: bool = False
    """Whether the scales have the matrices' dtype, as in many checkpoints."""

    def pack(self, w: Tensor) -> QuantizedWeights:
        assert self.format is not None
        packed = quantize(w, self.format, **self.options)
        return dataclasses.replace(packed, scales=packed.scales.to(w.dtype)) if self.has_narrow_scales else packed


SCHEMES = {
    "dense": Scheme(None, {}, 1, 30),
    "mxfp4": Scheme("mxfp4", {}, 32, 5),
    "mxfp4, rounded rows": Scheme("mxfp4", {"quantize_input": True}, 32, 1),
    "mxfp4, e8m0 rows": Scheme("mxfp4", {"quantize_input": "e8m0"}, 32, 1),
    "mxfp4, rows by token": Scheme("mxfp4", {"quantize_input": "token"}, 32, 1),
    "nvfp4": Scheme("nvfp4", {}, 16, 3),
    "fp8": Scheme("fp8", {"block": (48, 64)}, 1, 1),
    "fp8, blocks of 32": Scheme("fp8", {"block": (1, 32)}, 16, 1, has_narrow_scales=True),
    "fp8, blocks of 128": Scheme("fp8", {}, 1, 0),
    "fp8, rounded rows": Scheme("fp8", {"quantize_input": True}, 128, 3),
    "fp8, e8m0 rows": Scheme("fp8", {"quantize_input": "e8m0"}, 128, 2),
    "fp8, rows by token": Scheme("fp8", {"block": (1, 4096), "quantize_input": "token"}, 1, 2),
    "fp8, few scales": Scheme("fp8", {"block": (384, 4096), "quantize_input": "token"}, 1, 1),
    "int4": Scheme("int4", {}, 32, 2),
    "int4, groups of 128": Scheme("int4", {"group_size": 128}, 128, 2),
    "int4, groups of 256": Scheme("int4", {"group_size": 256}, 256, 1),
    "int4, zero points": Scheme("int4", {"group_size": 64, "zero_points": True}, 64, 2),
    "int4, groups of 8": Scheme("int4", {"group_size": 8, "quantize_input": "token"}, 8, 1),
    "int4, rounded rows": Scheme("int4", {"group_size": 128, "zero_points": True, "quantize_input": True}, 128, 1),
    "int4, e8m0 rows": Scheme("int4", {"zero_points": True, "quantize_input": "e8m0"}, 32, 1),
    "int4, rows by token": Scheme("int4", {"group_size": 128, "quantize_input": "token"}, 128, 1),
    "int8": Scheme("int8", {}, 1, 1),
    "int8, zero points": Scheme("int8", {"group_size": 16, "zero_points": True}, 16, 1),
}
CLAMPS = {
    "clamped": ClampedSwiGLU(1.702, 4.0),
    "clamped, in halves": ClampedSwiGLU(1.0, 3.0, offset=0.0, interleaved=False),
    "clamped, another offset": ClampedSwiGLU(1.3, 3.5, offset=-0.5, interleaved=False),
}
ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "relu2", *CLAMPS)
LEAVES = ("x", "weights", "w_up", "w_down", "b_up", "b_down", "up_a", "up_b", "down_a", "down_b")
_SMALL_WIDTHS = (7, 8, 24, 32, 33, 64, 64, 96, 100, 128, 128)
_WIDTHS = (*_SMALL_WIDTHS, 192, 256, 256, 320, 384, 512, 640)


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    function: str
    dtype: torch.dtype
    up: str
    down: str
    activation: str
    biases: tuple[bool, ...]
    ranks: tuple[int, ...]
    """Whether each projection has a bias, and the rank of its adapter or 0."""
    x_layout: str
    w_layouts: tuple[str, ...]
    hidden: int
    inner: int
    n_experts: int
    k: int
    n_tokens: int
    routing: str
    trained: tuple[str, ...]
    """Of `LEAVES`, those that get a gradient if the case has them."""
    invariant: bool
    hardware: str
    tiles: tuple[tuple[int, ...], ...] = ()
    """For the products in turn. The others choose their own."""
    wants_pair: bool = False

    @property
    def is_pair(self) -> bool:
        """Whether `w_up` is passed as two tensors. Its blocks of scales must not reach across them."""
        scheme = SCHEMES[self.up]
        block = scheme.options.get("block", (128, 128))[0] if scheme.format == "fp8" else 1
        is_plain = self.function == "moe_experts" and not (self.invariant or self.trained or any(self.ranks))
        is_whole = scheme.format is None or self.inner % math.lcm(block, 8) == 0
        return self.wants_pair and is_plain and is_whole and self.activation not in ("relu2", "clamped")

    def with_widths(self, hidden: float, inner: float) -> Case:
        """Rounded up to what the formats take."""
        up, down = SCHEMES[self.up].unit, SCHEMES[self.down].unit
        return dataclasses.replace(self, hidden=math.ceil(hidden / up) * up, inner=math.ceil(inner / down) * down)


def draw(seed: int, small: bool = False) -> Case:
    """A `small` case suits a CPU."""
    rng = random.Random(seed)

    def pick(**shares: int) -> str:
        return rng.choices(list(shares), list(shares.values()))[0]

    function = pick(moe_experts=8, sorted_experts=1, ragged_matmul=1)
    up = pick(**{name: scheme.share for name, scheme in SCHEMES.items()})
    down = up if rng.random() < 0.75 else pick(**{name: scheme.share for name, scheme in SCHEMES.items()})
    is_layer, rows = function == "moe_experts", rng.choice((0, 0.2, 0.2, 3, 10, 20, 20, 40, 70, 150, 300))
    n_experts = rng.choice((1, 2, 5) if small else (8, 32) if rows < 1 else (1, 2, 5, 8))
    k = rng.choice((1, 2, 2, 3, 8)) if is_layer else 1
    n_tokens = round(rng.uniform(0.7, 1.2) * (min(rows, 40) if small else rows) * n_experts / k)
    has_lora, trains = is_layer and rng.random() < 0.2, rng.random() < (0.2 if rows < 1 else 0.5)
    layouts = [pick(in_out=4, out_in=5, padded=1) for _ in range(2)]
    widths = _SMALL_WIDTHS if small else _WIDTHS
    return Case(
        seed, function, getattr(torch, pick(bfloat16=6, float16=3, float32=1)), up, down, rng.choice(ACTIVATIONS),
        biases=(rng.random() < 0.4, rng.random() < 0.4),
        ranks=tuple(rng.choice((0, 3, 16, 16, 24, 72)) if has_lora else 0 for _ in range(2)),
        x_layout=pick(dense=7, padded=1, misaligned=1, transposed=1),
        w_layouts=(layouts[0], layouts[rng.random() < 0.2]),
        hidden=0, inner=0, n_experts=n_experts, k=k, n_tokens=max(n_tokens, int(rng.random() < 0.9)),
        routing=pick(uniform=3, skewed=3, dropped=3, mapped=2, single=1),
        trained=tuple(name for name in LEAVES if trains and rng.random() < 0.8),
        invariant=is_layer and rng.random() < 0.1,
        hardware=pick(own=5, three_sms=4, generic=1), wants_pair=seed % 3 == 1,
    ).with_widths(rng.choice(widths), rng.choice(widths))  # fmt: skip


def routing_of(case: Case) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the ids as they are passed, their map or None, and the experts that they stand for, with -1 for none."""
    generator, n_experts, shape = torch.Generator().manual_seed(case.seed), case.n_experts, (case.n_tokens, case.k)
    spread = torch.rand(shape, generator=generator)
    experts = (spread ** (3 if case.routing == "skewed" else 1) * n_experts).long()
    if case.routing == "single":
        experts = torch.full(shape, case.seed % n_experts)
    if case.routing in ("dropped", "mapped"):
        experts[torch.rand(shape, generator=generator) < 0.2] = -1
    if case.function != "moe_experts":  # sorted, with the rows of no expert last
        experts = experts[(experts[:, 0] % (n_experts + 1)).argsort()]
    if case.routing != "mapped" or case.function != "moe_experts":
        return torch.where((experts < 0) & (spread < 0.5), n_experts, experts), None, experts
    expert_map = torch.tensor([-1, *reversed(range(n_experts)), -1])
    return (n_experts - experts).int(), expert_map, experts


def slice_sizes(case: Case) -> Tensor:
    experts = routing_of(case)[2]
    return torch.bincount(experts[experts >= 0], minlength=case.n_experts)


def _laid_out(tensor: Tensor, layout: str) -> Tensor:
    """The same values. All gaps in the storage are NaN."""
    if layout in ("transposed", "out_in"):
        return tensor.mT.contiguous().mT
    if layout in ("dense", "in_out"):
        return tensor
    first, width = {"padded": 8, "misaligned": 1}[layout], tensor.shape[-1]
    return tensor.new_full((*tensor.shape[:-1], width + 16), torch.nan)[..., first : first + width].copy_(tensor)


def tensors_of(
    case: Case,
    device: torch.device | str,
    normal: Callable[[tuple[int, ...], float], Tensor] | None = None,
    pack: Callable[[tuple[int, ...], Scheme], QuantizedWeights] | None = None,
) -> Tensors:
    """The case's `LEAVES` by name, and "grad". Every result then has elements of about 1."""
    generator = torch.Generator().manual_seed(case.seed)
    normal = normal or (lambda shape, std: (torch.randn(shape, generator=generator) * std).to(device, case.dtype))
    n, width = case.n_experts, case.inner * (1 if case.activation == "relu2" else 2)
    tensors: Tensors = {"x": _laid_out(normal((case.n_tokens, case.hidden), 1), case.x_layout)}
    if case.function == "moe_experts":
        weights = normal((case.n_tokens, case.k), 1).sigmoid()
        tensors["weights"] = weights.float() if case.seed % 4 == 0 else weights
    projections = [("up", case.hidden, width), ("down", case.inner, case.hidden)]
    for i, (name, n_in, n_out) in enumerate(projections[: 1 if case.function == "ragged_matmul" else 2]):
        scheme, shape, rank = SCHEMES[getattr(case, name)], (n, n_in, n_out), case.ranks[i]
        if scheme.format and pack:
            tensors[f"w_{name}"] = pack(shape, scheme)
        elif scheme.format:
            tensors[f"w_{name}"] = scheme.pack(normal(shape, n_in**-0.5))
        else:
            tensors[f"w_{name}"] = _laid_out(normal(shape, n_in**-0.5), case.w_layouts[i])
        if case.biases[i]:
            tensors[f"b_{name}"] = normal((n, n_out), 0.5)
        if rank:
            tensors[f"{name}_a"] = _laid_out(normal((n, n_in, rank), n_in**-0.5), case.w_layouts[i])
            tensors[f"{name}_b"] = normal((n, rank, n_out), rank**-0.5)
        tensors["grad"] = normal((case.n_tokens, n_out), 1)
    return tensors
