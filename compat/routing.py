"""The public `topk`: that of upstream from 3.7 on, whichever release is installed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from . import slots, upstream
from .generations.release import Release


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
        upstream.found.require("topk")
        n_experts = self.mask_metadata.col_sum.shape[0]
        words = slots.bit_words(self.indx, self.mask_metadata.row_sorted_indx, n_experts)
        return cast(Release, upstream.found).bit_matrix(words, self.indx.shape[0], n_experts)


torch.export.register_dataclass(BitmatrixMetadata, serialized_type_name="safe_ragged.compat.BitmatrixMetadata")
torch.export.register_dataclass(SparseMatrix, serialized_type_name="safe_ragged.compat.SparseMatrix")


def _converted(result: Any) -> SparseMatrix:
    order = result.mask_metadata
    slots.make_gradient_dense(result.vals)
    return SparseMatrix(
        result.indx, result.vals, BitmatrixMetadata(order.col_sum, order.col_sorted_indx, order.row_sorted_indx)
    )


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
    found, choice = upstream.found, slots.check_choice(x, k, apply_softmax, dim, y_indx, n_rows)
    best_first = found.generation == "matmul"  # earlier releases order a token's experts by id
    if all_gather:
        obstacle = found.obstacle("topk", choice.logits) if best_first else found.summary
        if obstacle is not None:
            raise NotImplementedError(f"all_gather: only upstream's topk has it, in eager mode, but {obstacle}")
    if all_gather or (best_first and slots.upstream_chooses(found, choice)):
        gathering = {"all_gather": True, "symm_mem_pool": symm_mem_pool} if all_gather else {}
        function = found.functions["topk"]
        return _converted(function(x, k, apply_softmax=apply_softmax, y_indx=y_indx, n_rows=n_rows, **gathering))
    weights, ids, routing = slots.choose(choice, by_id=False)
    order = BitmatrixMetadata(routing.metadata.slice_sizes, routing.scatter_indx, routing.row_indx.flatten())
    return SparseMatrix(ids, weights, order)
