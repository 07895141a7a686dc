"""Upstream's `topk`, on our routing wherever upstream's kernels cannot serve."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safe_ragged.checks import FLOATS, INTEGERS, check_count, check_devices, check_size, check_tensor
from safe_ragged.dispatch import is_plain_eager, needs_grad
from safe_ragged.formats import MAX_ROWS, MAX_TOPK_EXPERTS
from safe_ragged.routing import Routing, choose_experts, route, topk_route

from . import upstream

_LOGITS = (*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz)
_MAX_INT16 = 2**15 - 1
# Upstream picks from tiles of 32 experts, with `tl.topk`, and its index ranges are powers of two.
_UPSTREAM_K = (1, 2, 4, 8, 16, 32)
_WORD_BITS = 32


@dataclass
class BitmatrixMetadata:
    """The chosen slots, `token * k + j`, sorted by expert. All is int32."""

    col_sum: Tensor
    """`[experts]`: the slots of each expert."""
    col_sorted_indx: Tensor
    """`[tokens * k]`: the slot at each sorted position, and -1 after the last."""
    row_sorted_indx: Tensor
    """`[tokens * k]`: each slot's sorted position, or -1."""


@dataclass
class SparseMatrix:
    """The result of `topk`, with the attributes of upstream's class of this name."""

    indx: Tensor
    """`[tokens, k]`: the experts, best first, in int16; or the caller's `y_indx`."""
    vals: Tensor
    """`[tokens, k]`: their weights, in the logits' dtype."""
    mask_metadata: BitmatrixMetadata

    @property
    def mask(self) -> Any:
        """`[tokens, experts]`: upstream's bit matrix of the chosen experts. It is built on each access."""
        upstream.require("topk")
        from triton_kernels.tensor import wrap_torch_tensor
        from triton_kernels.tensor_details.dtype import BIT

        n_tokens, n_experts = self.indx.shape[0], self.mask_metadata.col_sum.shape[0]
        n_words, device = (n_experts + _WORD_BITS - 1) // _WORD_BITS, self.indx.device
        kept = self.mask_metadata.row_sorted_indx.view(self.indx.shape) >= 0
        bits = torch.zeros((n_words * _WORD_BITS + 1, n_tokens), dtype=torch.bool, device=device)
        bits = bits.scatter(0, torch.where(kept, self.indx.long(), n_words * _WORD_BITS).T, True)[:-1]
        places = 1 << torch.arange(_WORD_BITS, device=device)
        words = (bits.view(n_words, _WORD_BITS, n_tokens) * places[:, None]).sum(1).int().view(torch.uint32)
        return wrap_torch_tensor(words.T, dtype=BIT, shape=[n_tokens, n_experts])


torch.export.register_dataclass(BitmatrixMetadata, serialized_type_name="safe_ragged.compat.BitmatrixMetadata")
torch.export.register_dataclass(SparseMatrix, serialized_type_name="safe_ragged.compat.SparseMatrix")


def _check_arguments(logits: Tensor, k: int, dim: int, y_indx: Tensor | None, n_rows: Any) -> None:
    check_tensor("x", logits, ("tokens", "experts"), _LOGITS)
    n_experts = check_count("x.shape[1], the expert count", logits.shape[1], 1, _MAX_INT16)
    check_count("k", k, 1, n_experts if y_indx is None else MAX_ROWS)
    if dim != 1:
        raise ValueError(f"dim: expected 1, got {dim}")
    if y_indx is not None:
        check_tensor("y_indx", y_indx, ("tokens", "k"), INTEGERS)
        check_size("y_indx", y_indx, 0, logits.shape[0], "the rows of x")
        check_size("y_indx", y_indx, 1, k, "k")
        check_devices("x", logits, y_indx=y_indx)
    if isinstance(n_rows, Tensor):
        if n_rows.dtype not in INTEGERS or n_rows.numel() != 1:
            raise ValueError(f"n_rows: expected one integer, got {n_rows.dtype} of shape {list(n_rows.shape)}")
        check_devices("x", logits, n_rows=n_rows)
    elif n_rows is not None:
        check_count("n_rows", n_rows, 0, logits.shape[0])


def _upstream_serves(logits: Tensor, k: int, y_indx: Tensor | None, n_rows: Any) -> bool:
    return (
        upstream.obstacle("topk", logits) is None
        and is_plain_eager(y_indx, n_rows if isinstance(n_rows, Tensor) else None)
        and k in _UPSTREAM_K
        # Its kernels take these strides for granted, and its backward pass takes `n_rows` for a pointer.
        and logits.stride(1) == 1
        # It shifts bits in the type of `y_indx`, and miscounts the experts if that is narrower than a word.
        and (y_indx is None or (y_indx.is_contiguous() and 8 * y_indx.element_size() >= _WORD_BITS))
        and not (isinstance(n_rows, int) and needs_grad(logits))
    )


def _converted(result: Any) -> SparseMatrix:
    order = result.mask_metadata
    if result.vals.requires_grad:  # upstream's backward kernel takes the gradient for dense
        result.vals.register_hook(lambda grad: None if grad is None else grad.contiguous())
    return SparseMatrix(
        result.indx, result.vals, BitmatrixMetadata(order.col_sum, order.col_sorted_indx, order.row_sorted_indx)
    )


def _route_in_steps(
    logits: Tensor, k: int, apply_softmax: bool, y_indx: Tensor | None, n_rows: Any
) -> tuple[Tensor, Tensor, Routing]:
    """`topk_route` with the options that it lacks. A dropped slot has the weight 0 and passes no gradient."""
    ids = choose_experts(logits.detach(), k)[1] if y_indx is None else y_indx.long()
    if n_rows is not None:
        limit = n_rows.reshape(()).long() if isinstance(n_rows, Tensor) else n_rows
        ids = torch.where(torch.arange(logits.shape[0], device=logits.device)[:, None] < limit, ids, -1)
    routing = route(ids, logits.shape[1])
    kept = routing.row_indx >= 0
    weights = logits.gather(1, torch.where(kept, ids, 0).long())
    if apply_softmax:
        weights = torch.where(kept, weights.float(), torch.finfo(torch.float32).min).softmax(1)
    return torch.where(kept, weights, 0), ids, routing


def topk(
    x: Any,
    k: int,
    apply_softmax: bool = True,
    dim: int = 1,
    y_indx: Tensor | None = None,
    n_rows: int | Tensor | None = None,
    all_gather: bool = False,
    symm_mem_pool: Any = None,
) -> SparseMatrix:
    """Choose each token's best `k` experts, and sort the slots by expert.

    Args:
        x: `[tokens, experts]`, the logits: a `torch.Tensor` or upstream's wrapper of one.
        k: From 1 to the expert count.
        apply_softmax: Return the softmax of the chosen logits instead of the logits themselves.
        dim: Always 1.
        y_indx: `[tokens, k]`: experts to take instead of the best.
        n_rows: Route only the first so many tokens: an int, or one integer on the device of `x`. Not for a wrapper.
        all_gather: Gather the result from all ranks through `symm_mem_pool`. Only upstream can, in eager mode.
        symm_mem_pool: Upstream's `SymmetricMemoryPool`.

    >>> chosen = topk(torch.tensor([[0.0, 1, 2], [5, 3, 4]]), 2, apply_softmax=False)
    >>> chosen.indx.tolist(), chosen.vals.tolist()
    ([[2, 1], [0, 2]], [[2.0, 1.0], [5.0, 4.0]])
    >>> chosen.mask_metadata.col_sum.tolist(), chosen.mask_metadata.col_sorted_indx.tolist()
    ([1, 1, 2], [2, 1, 0, 3])
    """
    logits, rows = upstream.data_of(x), n_rows
    if not isinstance(x, Tensor) and isinstance(logits, Tensor) and logits.dim() == 2:
        if n_rows is not None:
            raise ValueError("n_rows: expected None, because x is a wrapper that has its own row count")
        logits, rows = logits[: x.shape_max[0], : x.shape[1]], x.shape[0]
    _check_arguments(logits, k, dim, y_indx, rows)
    if all_gather:
        obstacle = upstream.obstacle("topk", logits)
        if obstacle is not None:
            raise NotImplementedError(f"all_gather: only upstream's topk has it, in eager mode, but {obstacle}")
    if all_gather or _upstream_serves(logits, k, y_indx, rows):
        function = upstream.found.functions["topk"]
        gathering = {"all_gather": True, "symm_mem_pool": symm_mem_pool} if all_gather else {}
        return _converted(function(x, k, apply_softmax=apply_softmax, y_indx=y_indx, n_rows=n_rows, **gathering))

    if y_indx is None:
        check_count("x.shape[1], the expert count", logits.shape[1], 1, MAX_TOPK_EXPERTS)
    wide = logits if logits.dtype in FLOATS else logits.float()
    if apply_softmax and y_indx is None and rows is None:
        weights, ids, routing = topk_route(wide, k)
    else:
        weights, ids, routing = _route_in_steps(wide, k, apply_softmax, y_indx, rows)
    order = BitmatrixMetadata(routing.metadata.slice_sizes, routing.scatter_indx, routing.row_indx.flatten())
    return SparseMatrix(ids.to(torch.int16) if y_indx is None else y_indx, weights.to(logits.dtype), order)
