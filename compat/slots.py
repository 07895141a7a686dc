"""Upstream's top-k and its sort of the slots, on our routing."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from safe_ragged._core.checks import FLOATS, INTEGERS, check_count, check_devices, check_size, check_tensor
from safe_ragged._core.dispatch import is_plain_eager, needs_grad
from safe_ragged._core.limits import MAX_ROWS, MAX_TOPK_EXPERTS
from safe_ragged._core.torch_private import is_exporting
from safe_ragged.routing import Routing, choose_experts, route, topk_route

from .installation import Installation, data_of

WORD_BITS = 32
LOGITS = (*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
_MAX_INT16 = 2**15 - 1
# Upstream picks from tiles of 32 experts, with `tl.topk`, and its index ranges are powers of two.
_UPSTREAM_K = (1, 2, 4, 8, 16, 32)

RowCount = int | Tensor | None


class Choice(NamedTuple):
    """A checked call of upstream's `topk`."""

    logits: Tensor
    k: int
    apply_softmax: bool
    y_indx: Tensor | None
    n_rows: RowCount


def check_rows(name: str, n_rows: RowCount, first_name: str, first: Tensor) -> None:
    """Require a count of the rows of `first` that are in use: an int, or one integer on its device."""
    if isinstance(n_rows, Tensor):
        if n_rows.dtype not in INTEGERS or n_rows.numel() != 1:
            raise ValueError(f"{name}: expected one integer, got {n_rows.dtype} of shape {list(n_rows.shape)}")
        check_devices(first_name, first, **{name: n_rows})
    elif n_rows is not None:
        check_count(name, n_rows, 0, first.shape[0])


def check_choice(
    x: Any,
    k: int,
    apply_softmax: bool,
    dim: int,
    y_indx: Tensor | None,
    n_rows: RowCount,
    names: tuple[str, str, str] = ("x", "k", "y_indx"),
) -> Choice:
    """Check the arguments of `topk`, and unwrap `x`. `names` are the caller's for the three that have others."""
    x_name, k_name, indx_name = names
    logits = data_of(x)
    if not isinstance(x, Tensor) and isinstance(logits, Tensor) and logits.dim() == 2:
        if n_rows is not None:
            raise ValueError(f"n_rows: expected None, because {x_name} is a wrapper that has its own row count")
        logits, n_rows = logits[: x.shape_max[0], : x.shape[1]], x.shape[0]
    check_tensor(x_name, logits, ("tokens", "experts"), LOGITS)
    n_experts = check_count(f"{x_name}.shape[1], the expert count", logits.shape[1], 1, _MAX_INT16)
    k = check_count(k_name, k, 1, n_experts if y_indx is None else MAX_ROWS)
    if dim != 1:
        raise ValueError(f"dim: expected 1, got {dim}")
    if y_indx is not None:
        check_tensor(indx_name, y_indx, ("tokens", "k"), INTEGERS)
        check_size(indx_name, y_indx, 0, logits.shape[0], f"the rows of {x_name}")
        check_size(indx_name, y_indx, 1, k, k_name)
        check_devices(x_name, logits, **{indx_name: y_indx})
    check_rows("n_rows", n_rows, x_name, logits)
    # Inductor sorts a token's slots inside a fused kernel only if their number is a constant.
    return Choice(logits, int(guard_scalar(k)), apply_softmax, y_indx, n_rows)


def upstream_chooses(upstream: Installation, choice: Choice) -> bool:
    """Whether upstream's kernels can make this choice, here and now."""
    logits, k, _, y_indx, n_rows = choice
    return (
        upstream.obstacle("topk", logits) is None
        # It reads out of bounds for a given id that is out of range, and miscounts one that a token has twice.
        and y_indx is None
        and is_plain_eager(n_rows if isinstance(n_rows, Tensor) else None)
        and k in _UPSTREAM_K
        # Its kernels take these strides for granted, and its backward pass takes `n_rows` for a pointer.
        and logits.stride(1) == 1
        and not (isinstance(n_rows, int) and needs_grad(logits))
    )


def upstream_sorts(upstream: Installation, name: str, ids: Tensor) -> bool:
    """Whether upstream's function `name` can sort the slots of `ids`, `[tokens, k]`, here and now."""
    return upstream.obstacle(name, ids) is None and ids.shape[1] in _UPSTREAM_K and ids.is_contiguous()


def fitted_sizes(sizes: Tensor, n_rows: int) -> Tensor:
    """Contiguous int32 sizes, none negative, cut at `n_rows`. With others, upstream's kernels write out of bounds."""
    ends = torch.nn.functional.pad(sizes.long().clamp(0, n_rows), (1, 0)).cumsum(0)
    return ends.clamp_(max=n_rows).diff().int()


def make_gradient_dense(weights: Tensor) -> None:
    """Upstream's backward kernel takes the gradient of its weights for dense."""
    if weights.requires_grad:
        weights.register_hook(lambda grad: None if grad is None else grad.contiguous())


def drop_rows(ids: Tensor, n_rows: RowCount) -> Tensor:
    """`ids`, `[tokens, k]`, with -1 from row `n_rows` on."""
    if n_rows is None:
        return ids
    limit = n_rows.reshape(()).long() if isinstance(n_rows, Tensor) else n_rows
    return torch.where(torch.arange(ids.shape[0], device=ids.device)[:, None] < limit, ids.long(), -1)


def _choose_in_steps(logits: Tensor, choice: Choice) -> tuple[Tensor, Tensor, Routing]:
    """`topk_route` with the options that it lacks. A dropped slot has the weight 0 and passes no gradient."""
    ids = choose_experts(logits.detach(), choice.k)[1] if choice.y_indx is None else choice.y_indx.long()
    ids = drop_rows(ids, choice.n_rows)
    routing = route(ids, logits.shape[1])
    kept = routing.row_indx >= 0
    weights = logits.gather(1, torch.where(kept, ids, 0).long())
    if choice.apply_softmax:
        weights = torch.where(kept, weights.float(), torch.finfo(torch.float32).min).softmax(1)
    return torch.where(kept, weights, 0), ids, routing


def _order_by_id(weights: Tensor, ids: Tensor, routing: Routing) -> tuple[Tensor, Tensor, Routing]:
    """Renumber each token's slots in the order of their experts. No row moves, so the metadata holds."""
    k = ids.shape[1]
    ids, order = ids.sort(dim=1)
    old_slots = routing.scatter_indx
    places = order.argsort(dim=1).int().flatten()[old_slots.clamp(min=0)]
    slots = torch.where(old_slots >= 0, routing.gather_indx * k + places, -1)
    rows = routing.row_indx.gather(1, order)
    return weights.gather(1, order), ids, Routing(routing.metadata, slots, routing.gather_indx, rows)


def choose(choice: Choice, by_id: bool) -> tuple[Tensor, Tensor, Routing]:
    """Return the weights and ids, `[tokens, k]`, in upstream's dtypes, and their routing.

    A token's experts come in the order of `y_indx` if there is one, else by id or with the best first.
    """
    logits, k, apply_softmax, y_indx, n_rows = choice
    if y_indx is None:
        check_count("x.shape[1], the expert count", logits.shape[1], 1, MAX_TOPK_EXPERTS)
    upcast = logits if logits.dtype in FLOATS else logits.float()
    if apply_softmax and y_indx is None and n_rows is None:
        weights, ids, routing = topk_route(upcast, k)
    else:
        weights, ids, routing = _choose_in_steps(upcast, choice)
    if by_id and y_indx is None:
        weights, ids, routing = _order_by_id(weights, ids, routing)
    return weights.to(logits.dtype), ids.to(torch.int16) if y_indx is None else y_indx, routing


def bit_words(ids: Tensor, row_indx: Tensor, n_experts: int) -> Tensor:
    """`[tokens, words]` in uint32: a bit for the expert of each slot that has a row.

    As in upstream, the tokens are adjacent in memory, and padded to a multiple of 32.
    """
    n_tokens = ids.shape[0]
    ids = torch.where(row_indx.view(ids.shape) >= 0, ids.long(), -1).sort(dim=1).values
    # The bits are summed, so an expert that a token has twice must count once.
    counted = ids != torch.cat([ids.new_full((n_tokens, 1), -1), ids[:, :-1]], dim=1)
    bits = torch.where(counted, 1 << (ids % WORD_BITS), 0)
    words = ids.new_zeros(((n_experts + WORD_BITS - 1) // WORD_BITS, (n_tokens + 31) // 32 * 32))
    words = words.scatter_add(0, (ids.clamp(min=0) // WORD_BITS).T, bits.T).int()
    if not is_exporting():  # an export keeps unused results too, and PyTorch 2.11 cannot save a uint32
        words = words.view(torch.uint32)
    return words.as_strided((n_tokens, words.shape[0]), (1, words.shape[1]))
