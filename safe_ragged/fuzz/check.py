"""Run a case through the library and through a plain float32 loop, and compare them row by row."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from .. import LoRA, make_ragged_tensor_metadata, moe_experts, ragged_matmul, sorted_experts
from ..weights.schemes import InputRounding
from .cases import CLAMPS, SCHEMES, Case, Tensors, routing_of, slice_sizes

LORA_SCALE = 0.5
# Of a row's norm. Each is a few roundings in that dtype.
TOLERANCES = {torch.bfloat16: 0.02, torch.float16: 0.003, torch.float32: 1e-4}
# Hopper's FP8 tensor cores keep fewer bits of a sum. And an activation that differs in its last bit can round to the
# next e4m3 number, which is up to an eighth away, in an element that may be most of its row.
ROUNDED_ROWS, ROUNDED_ACTIVATION = 0.01, 1 / 8


def _gather_of(case: Case) -> Tensor | None:
    """For half the cases of `ragged_matmul`. Some indices lie outside `x`."""
    if case.seed % 2:
        return torch.randint(
            -1, case.n_tokens + 1, (case.n_tokens,), generator=torch.Generator().manual_seed(case.seed)
        )
    return None


def _with_gradients(case: Case, tensors: Tensors, function: Callable[[Tensors], Tensor]) -> dict[str, Tensor]:
    """The output, and the gradient of each trained tensor, by name."""
    names = [name for name in case.trained if isinstance(tensors.get(name), torch.Tensor)]
    leaves = {name: tensors[name].detach().requires_grad_() for name in names}
    out = function(tensors | leaves)
    gradients = torch.autograd.grad(out, list(leaves.values()), tensors["grad"]) if leaves else ()
    return {"output": out.detach(), **dict(zip(names, gradients, strict=True))}


def halves(w: Any) -> tuple[Any, ...]:
    """Of matrices or their bias, each in memory of its own. A factor that all outputs share goes to both."""
    if isinstance(w, Tensor):
        return tuple(half.clone() for half in w.chunk(2, -1))
    parts = {name: t.chunk(2, 1) for name, t in vars(w).items() if isinstance(t, Tensor)}
    fields = [{name: its[i].new_empty(its[i].shape).copy_(its[i]) for name, its in parts.items()} for i in (0, -1)]
    return tuple(dataclasses.replace(w, **its) for its in fields)


def ours(case: Case, tensors: Tensors) -> dict[str, Tensor]:
    device, (ids, expert_map, _) = tensors["x"].device, routing_of(case)

    def call(t: Tensors) -> Tensor:
        if case.function == "ragged_matmul":
            metadata = make_ragged_tensor_metadata(slice_sizes(case).to(device), case.n_tokens)
            gather = None if (gather := _gather_of(case)) is None else gather.to(device)
            return ragged_matmul(t["x"], t["w_up"], metadata, bias=t.get("b_up"), gather_indx=gather)
        if case.is_pair:
            t = t | {name: halves(t[name]) for name in ("w_up", "b_up") if name in t}
        activation = CLAMPS.get(case.activation, case.activation)
        options: dict[str, Any] = {"b_up": t.get("b_up"), "b_down": t.get("b_down"), "activation": activation}
        if case.function == "sorted_experts":
            return sorted_experts(t["x"], slice_sizes(case).to(device), t["w_up"], t["w_down"], **options)
        for name in ("up", "down"):
            options[f"lora_{name}"] = LoRA(t[f"{name}_a"], t[f"{name}_b"], LORA_SCALE) if f"{name}_a" in t else None
        return moe_experts(
            t["x"], ids.to(device), t["weights"], t["w_up"], t["w_down"], **options,
            expert_map=None if expert_map is None else expert_map.to(device), batch_invariant=case.invariant,
        )  # fmt: skip

    return _with_gradients(case, tensors, call)


def _activate(pre: Tensor, name: str, slack: float) -> Tensor:
    """A clamp passes the gradient up to `slack` beyond its limit."""
    if name == "relu2":
        return pre.relu() ** 2
    if clamp := CLAMPS.get(name):
        (gate, linear), limit = (pre[:, ::2], pre[:, 1::2]) if clamp.interleaved else pre.chunk(2, dim=1), clamp.limit
        gate = gate.detach().clamp(max=limit) + (gate - gate.detach()) * (gate <= limit + slack)
        linear = linear.detach().clamp(-limit, limit) + (linear - linear.detach()) * (linear.abs() <= limit + slack)
        return gate * torch.sigmoid(clamp.alpha * gate) * (linear + clamp.offset)
    gate, linear = pre.chunk(2, dim=1)
    if name == "swiglu":
        return silu(gate) * linear
    return gelu(gate, approximate={"geglu": "none", "geglu_tanh": "tanh"}[name]) * linear


def rounded_rows(rows: Tensor, width: int, power_of_two: bool = False) -> Tensor:
    """`rows` as e4m3 with a scale for every `width` columns, in float64, with the gradient of the identity."""
    parts = []
    for part in rows.detach().float().split(width, -1):
        scale = (part.abs().amax(-1, keepdim=True) * (1 / 448)).clamp(min=2.0**-126)
        scale = scale.double().log2().ceil().exp2().float() if power_of_two else scale
        parts.append((part * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale)
    return torch.cat(parts, -1) + (rows - rows.detach())


def _rounding(case: Case, name: str) -> InputRounding:
    return SCHEMES[getattr(case, name)].options.get("quantize_input", False)


def loop(case: Case, tensors: Tensors, slack: float = 0.0) -> dict[str, Tensor]:
    experts = routing_of(case)[2].to(tensors["x"].device)

    def project(t: Tensors, name: str, rows: Tensor, e: int) -> Tensor:
        w, rounding = t[f"w_{name}"], _rounding(case, name)
        w = w[e] if isinstance(w, torch.Tensor) else dense[name][e]
        width = rows.shape[1] if rounding == "token" else 128
        out = (rounded_rows(rows, width, rounding == "e8m0").float() if rounding else rows) @ w
        if f"{name}_a" in t:
            out = out + LORA_SCALE * (rows @ t[f"{name}_a"][e]) @ t[f"{name}_b"][e]
        return out + t[f"b_{name}"][e] if f"b_{name}" in t else out

    def call(t: Tensors) -> Tensor:
        x, out = t["x"], torch.zeros_like(t["grad"])
        if case.function == "ragged_matmul" and (gather := _gather_of(case)) is not None:
            x = torch.cat([x, x.new_zeros(1, case.hidden)])[gather.to(x.device)]
        for e in range(case.n_experts):
            tokens, ranks = torch.where(experts == e)
            rows = project(t, "up", x[tokens], e)
            if case.function != "ragged_matmul":
                rows = project(t, "down", _activate(rows, case.activation, slack), e)
            out = out.index_add(0, tokens, rows * t["weights"][tokens, ranks, None] if "weights" in t else rows)
        return out

    plain = {name: t.float() if isinstance(t, torch.Tensor) else t for name, t in tensors.items()}
    dense = {name[2:]: t.dequantize(torch.float32) for name, t in tensors.items() if not isinstance(t, torch.Tensor)}
    return _with_gradients(case, plain, call)


def faults(case: Case, tensors: Tensors, results: dict[str, Tensor], most: float = 1) -> list[str]:
    """A line for each result with a row that is off by more than `most` tolerances."""
    tolerance = max(TOLERANCES[case.dtype], ROUNDED_ROWS * bool(_rounding(case, "up")))
    tolerance = max(tolerance, ROUNDED_ACTIVATION * bool(_rounding(case, "down") and "w_down" in tensors))
    # Where a sum is within its error of the clamp's limit, either gradient is right. Each side of the limit counts by
    # itself, since what two sums of one row add to its gradient can cancel.
    slack = 2 * tolerance if case.activation in CLAMPS and case.trained else 0.0
    exact, found = loop(case, tensors), []
    sides = [loop(case, tensors, its) for its in (-slack, slack) if slack]
    for name, got in results.items():
        expected, like = exact[name], tensors["grad" if name == "output" else name]
        if (got.shape, got.dtype) != (like.shape, like.dtype):
            found.append(f"{name} is {got.dtype} {list(got.shape)}")
        elif got.numel():
            # A row can be small by cancellation, and still has the errors of its terms. The other rows of its matrix
            # show their size. Another expert's do not, since it has other tokens and weights.
            norms = expected.norm(dim=-1)
            usual = (norms.square().sum(-1) / norms.count_nonzero(-1).clamp(min=1)).sqrt()  # idle rows are zeros
            norms = norms.maximum(usual[..., None]).clamp(min=0.25 * expected.shape[-1] ** 0.5)
            if name == "weights":  # those terms are the experts' outputs, before weights of about a half
                norms = norms.maximum(2 * exact["output"].norm(dim=-1)).clamp(min=0.5 * case.hidden**0.5)
            allowed = tolerance * norms + sum((side[name] - expected).norm(dim=-1) for side in sides)
            errors = (got.float() - expected).norm(dim=-1) / allowed
            if wrong := (~(errors <= most)).sum().item():
                found.append(
                    f"{name}: {wrong} of {errors.numel()} rows are off, by up to {errors.max():.3g} tolerances"
                )
            elif errors.numel() >= 32 and (typical := errors.square().mean().sqrt()) > most / 2:
                found.append(f"{name}: an average row is off by {typical:.3g} tolerances")
    return found
