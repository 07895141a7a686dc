"""The expert layer: route, project up, activate, project down, and sum."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ._core.checks import FLOATS, check_count, check_devices, check_size, check_tensor, floats_for
from ._core.dispatch import autocast
from ._core.gates import GATES, Gate, apply_gate
from ._core.limits import MAX_HOPPER_SLOTS, MAX_SLICES
from ._core.rows import fill_unused, upcast
from ._ops.adapted import adapted_experts
from ._ops.experts import experts
from ._ops.paired import paired_experts, takes_pair
from .activations import Activation, fused_gate
from .combine import combine
from .matmul import project
from .metadata import RaggedTensorMetadata
from .routing import check_route_arguments, route
from .weights import DENSE, LoRA, Projection, QuantizedWeights, check_lora, check_projection

Matrices = Tensor | QuantizedWeights
Up = Matrices | tuple[Matrices, Matrices]
Bias = Tensor | tuple[Tensor, Tensor] | None


def _check_rows(name: str, result: Tensor, x: Tensor, n_rows: int, width: int) -> Tensor:
    """Check what a caller's function returned, and bring it to the layer's dtype."""
    check_tensor(name, result, ("rows", "width"), (*FLOATS, torch.float64))
    check_size(name, result, 0, n_rows, "one for each row that it got")
    check_size(name, result, 1, width, "the width that the next step takes")
    check_devices("x", x, **{name: result})
    return _in_dtype_of(x, result)


def _in_dtype_of(x: Tensor, rows: Tensor) -> Tensor:
    """An exported `to` asserts its input's dtype, which autocast may change."""
    return rows if rows.dtype == x.dtype else rows.to(x.dtype)


def _check_up(
    name: str, w: Matrices, bias_name: str, bias: Tensor | None, x: Tensor, w_down: Matrices, n_parts: int | None
) -> Projection:
    """Its width is `n_parts` times the inner width, if that is given."""
    up = check_projection(name, w, bias_name, bias, x)
    _, inner, hidden = w_down.shape
    check_size(name, w, 1, hidden, "the width of x")
    check_size("w_down", w_down, 0, w.shape[0], "the experts of w_up")
    if n_parts is not None:
        check_size(name, w, 2, n_parts * inner, f"{'twice ' * (n_parts - 1)}the inner width of w_down")
    return up


def check_experts(
    x: Tensor, rows_name: str, w_up: Up, w_down: Matrices, b_up: Bias, b_down: Tensor | None, activation: Activation
) -> tuple[Tensor, tuple[Projection, ...], Projection, Gate | None]:
    """Cast and check the operands. Return `x`, one projection up or two, the one down, and the fused activation."""
    x, w_up, w_down, up_bias, b_down = autocast(x, w_up, w_down, b_up, b_down)
    check_tensor("x", x, (rows_name, "hidden"), floats_for(x))
    down, gate = check_projection("w_down", w_down, "b_down", b_down, x), fused_gate(activation)
    check_size("w_down", w_down, 2, x.shape[1], "the width of x")
    ups: tuple[Projection, ...]
    if not isinstance(w_up, tuple):
        ups = (_check_up("w_up", w_up, "b_up", up_bias, x, w_down, None if gate is None else gate.n_parts),)
    elif len(w_up) != 2 or not (b_up is None or (isinstance(b_up, tuple) and len(b_up) == 2)):
        got = f"{len(w_up)} matrices, and a b_up of type {type(b_up).__name__}"
        raise ValueError(f"w_up: expected the pair (gate, linear), with a pair or None as b_up, got {got}")
    elif gate is not None and gate.n_parts == 1:
        raise ValueError(f"w_up: expected one tensor for {activation!r}, which has no gate, got a pair")
    else:
        _, *parts = autocast(x, *w_up, *(b_up or (None, None)))
        n_parts = None if gate is None else 1
        ups = tuple([_check_up(f"w_up[{i}]", parts[i], f"b_up[{i}]", parts[2 + i], x, w_down, n_parts) for i in (0, 1)])
    check_count("len(w_up), the expert count", w_down.shape[0], 1, MAX_SLICES)
    return x, ups, down, gate


def _with_lora(name: str, lora: object, w_name: str, projection: Projection, x: Tensor) -> Projection:
    if lora is None:
        return projection
    values, bias, format, scales, extra, _, _ = projection
    return Projection(values, bias, format, scales, extra, check_lora(name, lora, w_name, projection.shape, x))


def _ups_with_lora(lora_up: object, ups: tuple[Projection, ...], x: Tensor) -> tuple[Projection, ...]:
    if len(ups) == 1:
        return (_with_lora("lora_up", lora_up, "w_up", ups[0], x),)
    if not isinstance(lora_up, tuple) or len(lora_up) != 2:
        raise TypeError(f"lora_up: expected a pair, as w_up is one, got {type(lora_up).__name__}")
    return tuple([_with_lora(f"lora_up[{i}]", lora_up[i], f"w_up[{i}]", ups[i], x) for i in (0, 1)])


def _project(x: Tensor, projection: Projection, metadata: RaggedTensorMetadata, *indices: Tensor) -> Tensor:
    """`project`, with two more matmuls for LoRA."""
    out = project(x, projection, metadata, *indices)
    if projection.low_rank is None:
        return out
    a, b, scale, _ = projection.low_rank
    narrow = project(x, Projection(_in_dtype_of(x, upcast(a) * scale), None, DENSE), metadata, *indices)
    return out + project(narrow, Projection(_in_dtype_of(x, b), None, DENSE), metadata)


def _is_kept(rows: Tensor, metadata: RaggedTensorMetadata) -> Tensor:
    return torch.arange(rows.shape[0], device=rows.device)[:, None] < metadata.slice_offs[-1]


def unfused_experts(
    x: Tensor,
    ups: tuple[Projection, ...],
    down: Projection,
    activation: Activation,
    metadata: RaggedTensorMetadata,
    *indices: Tensor,
) -> Tensor:
    """The experts' output rows, from one matmul for each projection. `indices` are those of `project`."""
    parts, gate = [_project(x, up, metadata, *indices) for up in ups], fused_gate(activation)
    if gate is not None:
        hidden = apply_gate(parts[0], gate) if len(parts) == 1 else GATES[gate.kind].forward(parts, gate)
    elif callable(activation):
        pre = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        hidden = activation(fill_unused(pre, _is_kept(pre, metadata)))
        hidden = _check_rows("the result of activation", hidden, x, pre.shape[0], down.shape[1])
    return _project(_in_dtype_of(x, hidden), down, metadata)


def run_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_up: Up,
    w_down: Matrices,
    b_up: Bias,
    b_down: Tensor | None,
    activation: Activation,
    expert_map: Tensor | None = None,
    after: Callable[[Tensor], Tensor] | None = None,
    lora_up: LoRA | tuple[LoRA | None, LoRA | None] | None = None,
    lora_down: LoRA | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """`moe_experts`, with a function `after` on the experts' output rows, before they are weighted."""
    x, ups, down, gate = check_experts(x, "tokens", w_up, w_down, b_up, b_down, activation)
    check_route_arguments(expert_ids, expert_map)
    n_tokens = x.shape[0]
    check_size("expert_ids", expert_ids, 0, n_tokens, "the tokens of x")
    check_tensor("weights", weights, ("tokens", "k"), (*FLOATS, x.dtype) if x.dtype not in FLOATS else FLOATS)
    check_size("weights", weights, 0, n_tokens, "the tokens of x")
    check_size("weights", weights, 1, expert_ids.shape[1], "the k of expert_ids")
    check_devices("x", x, expert_ids=expert_ids, weights=weights)
    fused = experts
    if lora_up is not None:
        ups, fused = _ups_with_lora(lora_up, ups, x), adapted_experts
    if lora_down is not None:
        down, fused = _with_lora("lora_down", lora_down, "w_down", down, x), adapted_experts
    if gate is not None and after is None and len(ups) == 1:
        if batch_invariant and (ups[0].scales is not None or down.scales is not None):
            check_count("expert_ids.numel(), with batch_invariant", expert_ids.numel(), 0, MAX_HOPPER_SLOTS)
        return fused(x, expert_ids, weights, ups[0], down, expert_map, gate, bool(batch_invariant))
    if batch_invariant:
        raise ValueError("batch_invariant: expected a fused activation, one w_up, and no norm after the experts")
    if gate is not None and after is None and takes_pair(x, weights, ups[0], ups[1], down):
        return paired_experts(x, expert_ids, weights, ups[0], ups[1], down, expert_map, gate)

    routing = route(expert_ids, down.shape[0], expert_map=expert_map)
    rows = unfused_experts(x, ups, down, activation, routing.metadata, routing.gather_indx, routing.row_indx)
    if after is not None:
        result = after(fill_unused(rows, _is_kept(rows, routing.metadata)))
        rows = _check_rows("the result of the norm after the experts", result, x, rows.shape[0], x.shape[1])
    return combine(rows, weights, routing)


def moe_experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_up: Up,
    w_down: Matrices,
    *,
    b_up: Bias = None,
    b_down: Tensor | None = None,
    activation: Activation = "swiglu",
    expert_map: Tensor | None = None,
    lora_up: LoRA | tuple[LoRA | None, LoRA | None] | None = None,
    lora_down: LoRA | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    """Send each token through its experts, and sum their outputs by `weights`.

    Differentiable in `x`, `weights`, both biases, LoRA's factors, and each matrix that is not quantised.

    Args:
        x: `[tokens, hidden]`, in bfloat16, float16 or float32.
        expert_ids: `[tokens, k]`, as `route` takes them. A dropped slot adds nothing, whatever its weight.
        weights: `[tokens, k]`, in any of the three dtypes.
        w_up: `[experts, hidden, 2 * inner]`, in any strides, or quantised. With a callable, as wide as that takes.
            Or a pair, the gate's matrices and the linear half's, which are not copied.
        w_down: `[experts, inner, hidden]`, in any strides, or quantised.
        b_up: `[experts, 2 * inner]`, or a pair if `w_up` is one.
        b_down: `[experts, hidden]`.
        activation: "swiglu", "geglu" or "geglu_tanh", with the gate in the first half, a `ClampedSwiGLU`, or
            "relu2", which has no gate and so a `w_up` of width `inner`: these are fused. Any other callable maps
            `[tokens * k, width of w_up]` to `[tokens * k, inner]`, row by row.
        expert_map: As in `route`. The matrices and biases then hold the local experts.
        lora_up: An adapter beside `w_up`, or a pair if that is one.
        lora_down: An adapter beside `w_down`.
        batch_invariant: Give a token's output the same bits in any batch, with or without gradients, eager or compiled.

    Returns:
        `[tokens, hidden]`, in the dtype of `x`, or in autocast's.

    >>> x, w_up, w_down = torch.ones(1, 1), torch.ones(2, 1, 1), torch.tensor([[[10.0]], [[20.0]]])
    >>> moe_experts(x, torch.tensor([[0, 1]]), torch.tensor([[0.75, 0.25]]), w_up, w_down, activation=torch.relu)
    tensor([[12.5000]])
    """
    return run_experts(
        x, expert_ids, weights, w_up, w_down, b_up, b_down, activation, expert_map, None, lora_up, lora_down,
        batch_invariant,
    )  # fmt: skip
