"""The expert layer, forward and backward: its products and the order of their launches. `reference` has the shapes.

Inference, training, LoRA and rows that a model has sorted itself all go through `_layer` and `_layer_backward`. Which
kernel takes a product is the business of `gemm`.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._core.gates import Gate
from .._core.gradients import Gradients, Needs
from .._core.layouts import Slices, layout_for_rows
from ..weights import Projection
from . import lora
from .gate_gradient import GateGradient
from .gates import activate
from .gemm import Problem, Result, Rows, Sorted, Unsorted, choose, choose_grouping, run
from .gemm.gradients import input_gradient, through_gate, unweighted_dtype, weight_gradient
from .metadata.make import make_metadata
from .routing import route
from .rows import combine, slice_sum, slot_dots, spread_tokens
from .runtime import empty, replayed


class _Routing(NamedTuple):
    """For the backward pass."""

    grouping: Sorted
    row_indx: Tensor
    slots: Tensor
    """Each row's slot."""
    weights: Tensor
    bias_dots: Tensor | None = None
    """The part of the routing weights' gradient that comes from the bias of the projection down."""


def _slices(base: Tensor, n_experts: int, n_rows: int) -> Slices:
    sizes, offs, block_offs, schedule = layout_for_rows(n_experts, n_rows).views(base)
    return Slices(sizes, offs, schedule, block_offs)


def _sort(expert_ids: Tensor, weights: Tensor, n_experts: int, expert_map: Tensor | None) -> _Routing:
    (base, slots, gather, row_indx), n_rows = route(expert_ids, n_experts, expert_map), expert_ids.numel()
    return _Routing(Sorted(_slices(base, n_experts, n_rows), n_rows, gather, row_indx), row_indx, slots, weights)


def _presorted(counts: Tensor, n_rows: int) -> Sorted:
    return Sorted(_slices(make_metadata(counts, n_rows), counts.shape[0], n_rows), n_rows)


def _problem_down(up: Problem, down: Projection, weights: Tensor | None) -> Problem:
    """Until the projection up has run, its rows stand in. Rows that are no token's slots leave the layer unsummed."""
    return Problem(
        Rows(up.x.values), down, up.grouping, weights=weights, dtype=up.out_dtype, zero_rest=weights is None,
        invariant=up.invariant,
    )  # fmt: skip


def _project_up(up: Problem, down: Problem) -> Result:
    gate, kernel = up.gate, choose(up).kernel
    assert gate is not None and kernel is not None
    reader = choose(down).kernel
    if reader and reader.name == kernel.stages_for and down.projection.low_rank is None:  # an adapter reads plain rows
        up = up._replace(feeds=down.projection)
    if down.projection.format.input_block:
        # The activation's last bit can decide how it is rounded to e4m3, so it must follow from the saved input alone.
        up = up._replace(gate=gate._replace(input_dtype=up.out_dtype))
    if kernel.fuses(up):
        return run(up)
    pre = run(up._replace(gate=None, save=False, zero_rest=up.save, feeds=None)).rows.values
    return Result(Rows(activate(pre, gate)), pre if up.save else None)


def _layer(up: Problem, down: Projection, weights: Tensor | None) -> tuple[Tensor, ...]:
    """Return the output, the gate's input, and with `save` the rank-wide rows of each adapter."""
    x, second = up.x.values, _problem_down(up, down, weights)
    up = lora.with_update(up, zero_rest=up.save)
    hidden = _project_up(up, second)
    second = lora.with_update(second._replace(x=hidden.rows), zero_rest=up.save)
    result = run(second)
    out = result.rows.values
    if weights is not None and not result.is_summed:
        row_indx = up.sorted.row_indx if result.row_indx is None else result.row_indx
        out = combine(out, cast(Tensor, row_indx), weights)
    kept = [its.rows for its in (up.update, second.update) if its and up.save]
    return out, empty(x, (0, up.width)) if hidden.saved is None else hidden.saved, *kept


@replayed
def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    expert_map: Tensor | None,
    gate: Gate,
    save: bool,
    invariant: bool,
) -> tuple[Tensor, ...]:
    to_be_sorted = Sorted(cast(Slices, None), expert_ids.numel())
    problem = Problem(Rows(x, of_tokens=True), up, to_be_sorted, gate, save, invariant=invariant)
    # Without a sort, the projection down relies on the wait of the one up, so that must not be empty.
    if not save and 0 not in up.shape and expert_ids.numel() > 0:
        groupings = Unsorted(expert_ids, expert_map, False), Unsorted(expert_ids, expert_map, True), to_be_sorted
        ups = [problem._replace(grouping=grouping) for grouping in groupings]
        problem = ups[choose_grouping([(its, _problem_down(its, down, weights)) for its in ups])]
    if problem.grouping is to_be_sorted:
        problem = problem._replace(grouping=_sort(expert_ids, weights, up.shape[0], expert_map).grouping)
    return _layer(problem, down, weights)


@replayed
def sorted_experts(
    x: Tensor, counts: Tensor, up: Projection, down: Projection, gate: Gate, save: bool
) -> tuple[Tensor, Tensor]:
    out, pre = _layer(Problem(Rows(x), up, _presorted(counts, x.shape[0]), gate, save), down, None)
    return out, pre


def _layer_backward(
    grad: Tensor, x: Tensor, up: Projection, down: Projection, pre: Tensor, gate: Gate, routing: _Routing, needs: Needs
) -> Gradients:
    grouping, row_indx, weights = routing.grouping, routing.row_indx, routing.weights
    tokens, d_tokens, is_routed = Rows(x, of_tokens=True), Rows(grad, of_tokens=True), grouping.gather is not None
    (sizes, offs, *_), n_rows, lora_up, lora_down = grouping.slices, grouping.n_rows, up.low_rank, down.low_rank
    need_pre, need_hidden = needs.pre, needs.w_down or needs.down_a
    if pre.shape[0] != n_rows and (need_pre or need_hidden or needs.weights):
        pre = run(Problem(tokens, up, grouping)).rows.values

    # The routing weights may scale the activation or the gradient. The first saves a pass over the rows, but in float16
    # it could leave the range, and a bias needs the second. A frozen bias counts too, so that freezing changes no bits.
    weighs_hidden = is_routed and x.dtype != torch.float16 and down.bias is None
    back = GateGradient(
        gate, pre, weights, row_indx, routing.slots, routing.bias_dots, weighs_hidden,
        d_pre=empty(x, (n_rows, up.shape[2])) if need_pre else None,
        hidden=empty(x, (n_rows, down.shape[1])) if need_hidden else None,
        d_weights=empty(weights, row_indx.shape) if needs.weights else None,
        rounding=down.format if needs.weights and down.format.input_block else None,
    )  # fmt: skip
    d_pre, d_weights, down_update = back.d_pre, back.d_weights, None
    if lora_down and (need_pre or d_weights is not None or needs.down_a):
        down_update = lora.update(d_tokens, lora_down, grouping, transposed=True, dtype=unweighted_dtype(x))
    if back.rounding and down_update:
        back = back._replace(adapter_grad=lora.product(down_update, grouping))
    if need_pre or need_hidden or d_weights is not None:
        through_gate(input_gradient(d_tokens, down, grouping, None if back.rounding else down_update), back)

    d_w_down = d_b_down = d_down_a = d_down_b = None
    if needs.w_down or needs.b_down:
        d_rows = Rows(spread_tokens(grad, row_indx, weights)) if is_routed and not weighs_hidden else d_tokens
        if needs.w_down and back.hidden is not None:
            d_w_down = weight_gradient(Rows(back.hidden), d_rows, grouping, down.values)
        d_b_down = slice_sum(d_rows.values, sizes, offs, None) if needs.b_down else None
        del d_rows
    if needs.down_a and lora_down and down_update and back.hidden is not None:
        narrow = down_update.rows if weighs_hidden else lora.weigh_rows(down_update.rows, row_indx, weights, x.dtype)
        d_down_a = lora.factor_gradient(Rows(back.hidden), narrow, grouping, lora_down.a)
    if needs.down_b and lora_down and lora_down.rows is not None:
        narrow = lora.weigh_rows(lora_down.rows, row_indx, weights, unweighted_dtype(x))
        d_down_b = lora.factor_gradient(d_tokens, narrow, grouping, lora_down.b, transposed=True)
    del back  # the activation, before the next rows of that size are allocated

    d_x = d_w_up = d_b_up = d_up_a = d_up_b = up_update = None
    if d_pre is not None:
        if lora_up and (needs.x or needs.up_a):
            up_update = lora.update(Rows(d_pre), lora_up, grouping, transposed=True)
            d_up_a = lora.factor_gradient(tokens, up_update.rows, grouping, lora_up.a) if needs.up_a else None
        if needs.up_b and lora_up and lora_up.rows is not None:
            d_up_b = lora.factor_gradient(Rows(d_pre), lora_up.rows, grouping, lora_up.b, transposed=True)
        if needs.x:
            d_x = run(
                input_gradient(Rows(d_pre), up, grouping, up_update)._replace(zero_rest=not is_routed)
            ).rows.values
            d_x = combine(d_x, row_indx, None) if is_routed else d_x
        d_w_up = weight_gradient(tokens, Rows(d_pre), grouping, up.values) if needs.w_up else None
        d_b_up = slice_sum(d_pre, sizes, offs, None) if needs.b_up else None
    return d_x, d_weights, d_w_up, d_w_down, d_b_up, d_b_down, d_up_a, d_up_b, d_down_a, d_down_b


@replayed
def experts_backward(
    grad: Tensor,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    up: Projection,
    down: Projection,
    expert_map: Tensor | None,
    pre: Tensor,
    gate: Gate,
    needs: tuple[bool, ...],
) -> Gradients:
    routing, asked = _sort(expert_ids, weights, up.shape[0], expert_map), Needs(*needs)
    if asked.weights and down.bias is not None:
        routing = routing._replace(bias_dots=slot_dots(grad, down.bias, expert_ids, expert_map))
    return _layer_backward(grad, x, up, down, pre, gate, routing, asked)[: len(needs)]


@replayed
def _sorted_backward(
    grad: Tensor,
    x: Tensor,
    counts: Tensor,
    up: Projection,
    down: Projection,
    pre: Tensor,
    gate: Gate,
    needs: tuple[bool, ...],
    row_indx: Tensor,
    ones: Tensor,
) -> Gradients:
    routing = _Routing(_presorted(counts, x.shape[0]), row_indx, row_indx.select(1, 0), ones)
    d_x, _, *others = _layer_backward(grad, x, up, down, pre, gate, routing, Needs(needs[0], False, *needs[1:]))
    return (d_x, *others)[: len(needs)]


def sorted_experts_backward(
    grad: Tensor,
    x: Tensor,
    counts: Tensor,
    up: Projection,
    down: Projection,
    pre: Tensor,
    gate: Gate,
    needs: tuple[bool, ...],
) -> Gradients:
    """Each row is a token with one slot, whose weight is 1."""
    row_indx = torch.arange(x.shape[0], dtype=torch.int32, device=x.device)[:, None]
    return _sorted_backward(grad, x, counts, up, down, pre, gate, needs, row_indx, x.new_ones(row_indx.shape))
