"""One product of rows and experts' matrices, as every kernel gets it."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.gates import Gate
from ..._core.layouts import Slices
from ...weights import Projection
from ..gate_gradient import GateGradient
from ..gates import output_width
from ..rows import spread, zero_rest
from ..runtime import empty


class Kind(enum.Enum):
    """What a kernel is written for."""

    BY_SLOT = "slot by slot"
    MASKED = "as one masked batch"
    SORTED = "on sorted rows"
    GATE_GRADIENT = "with the gate's derivative"
    WEIGHT_GRADIENT = "for the matrices' gradient"


class Sorted(NamedTuple):
    """The grouping in which each expert's rows are one slice."""

    slices: Slices
    n_rows: int
    gather: Tensor | None = None
    """Each row's token. Without it, each row is one."""
    row_indx: Tensor | None = None
    """`[tokens, k]`: each slot's row, or -1."""


class Unsorted(NamedTuple):
    """The grouping without a sort: the kernel reads the ids, and there is a row for each slot."""

    expert_ids: Tensor
    expert_map: Tensor | None
    is_masked: bool
    """Whether an expert takes all tokens at once, masking those that did not choose it. If not, each slot is alone."""

    @property
    def n_rows(self) -> int:
        return self.expert_ids.numel()


class Staged(NamedTuple):
    """What comes with rows that are in the form of Hopper's packed kernels."""

    scales: Tensor | None
    """`[rows, blocks]`, if the rows are e4m3."""
    counters: Tensor
    """`[2]`. A product that stages its own rows counts its tiles in the first, and the next one in the second."""
    row_indx: Tensor | None
    """Without a sort, each slot's row."""


class Rows(NamedTuple):
    values: Tensor
    of_tokens: bool = False
    """Whether `values` has a row for each token, which the grouping gathers."""
    staged: Staged | None = None


class Update(NamedTuple):
    """LoRA's part of a product, `rows @ factor[expert]`. Both are contiguous."""

    rows: Tensor
    """`[rows, rank]`."""
    factor: Tensor
    """`[experts, rank, out]`."""

    def from_expert(self, lowest: int) -> "Update":
        return Update(self.rows, self.factor.narrow(0, lowest, self.factor.shape[0] - lowest))


class Result(NamedTuple):
    rows: Rows
    saved: Tensor | None = None
    """The gate's input, if `Problem.save` asks."""
    row_indx: Tensor | None = None
    """Without a sort, `[tokens, k]` from the projection down: each slot's row, or -1."""
    is_summed: bool = False
    """Whether the rows are tokens again, summed by `Problem.weights`."""


class Problem(NamedTuple):
    """Each group of rows times its expert's matrix, plus the bias and the `update`, and then an epilogue."""

    x: Rows
    projection: Projection
    grouping: Sorted | Unsorted
    gate: Gate | None = None
    save: bool = False
    """Whether the gate's input is a result too."""
    backward: GateGradient | None = None
    """Makes the product the activation's gradient, from which the epilogue goes back through the gate."""
    weights: Tensor | None = None
    """The routing weights, by which a kernel may sum each token's rows."""
    update: Update | None = None
    addends: Tensor | None = None
    """Without a sort, LoRA's part: `[slots, width]` in float32."""
    transposed: bool = False
    """Whether the sum runs over the outputs of packed matrices. Dense ones have a view for that."""
    grad: Rows | None = None
    """Makes it the matrices' gradient: `x[slice].T @ grad[slice]` is written to the projection's values."""
    dtype: torch.dtype | None = None
    """Of the result, if not that of the rows."""
    zero_rest: bool = False
    """Whether rows in no slice come out as zeros. If not, they are left unwritten."""
    is_narrow: bool = False
    """Whether the result is only as wide as an adapter's rank."""
    scale: float | None = None
    """What such a product is multiplied by."""
    invariant: bool = False
    """Whether a row's bits must not depend on the other rows. Tensor cores sum dense matrices in one order."""
    feeds: Projection | None = None
    """The projection that takes the result, if that has no adapter, and runs on the kernel's `stages_for`."""

    @property
    def kind(self) -> Kind:
        if isinstance(self.grouping, Unsorted):
            return Kind.MASKED if self.grouping.is_masked else Kind.BY_SLOT
        if self.grad is not None:
            return Kind.WEIGHT_GRADIENT
        return Kind.SORTED if self.backward is None else Kind.GATE_GRADIENT

    @property
    def sorted(self) -> Sorted:
        assert isinstance(self.grouping, Sorted)
        return self.grouping

    @property
    def unsorted(self) -> Unsorted:
        assert isinstance(self.grouping, Unsorted)
        return self.grouping

    @property
    def gather(self) -> Tensor | None:
        """For each sorted row, that of `x` which it is."""
        return self.sorted.gather if self.x.of_tokens else None

    @property
    def is_first_launch(self) -> bool:
        """Whether none of our kernels comes before it in the layer."""
        return isinstance(self.grouping, Unsorted) and self.x.of_tokens and self.addends is None

    @property
    def n_in(self) -> int:
        return self.projection.shape[2 if self.transposed else 1]

    @property
    def width(self) -> int:
        """Of the product, before a gate."""
        return self.projection.shape[1 if self.transposed else 2]

    @property
    def n_out(self) -> int:
        return output_width(self.width, self.gate)

    @property
    def out_dtype(self) -> torch.dtype:
        return self.dtype or self.x.values.dtype

    def gathered(self, rows: Rows) -> Tensor:
        """The sorted rows, which are a copy if they must be gathered."""
        gather = self.sorted.gather
        return spread(rows.values, gather, None) if rows.of_tokens and gather is not None else rows.values

    def allocate(self) -> Result:
        """The tensors of a plain or gated product."""
        n_rows, like = self.grouping.n_rows, self.x.values
        out = empty(like, (n_rows, self.n_out), self.out_dtype)
        pre = empty(like, (n_rows, self.width)) if self.save else None
        if self.zero_rest:
            zero_rest(out, self.sorted.slices)
        if pre is not None:  # it leaves the operator
            zero_rest(pre, self.sorted.slices)
        if isinstance(self.grouping, Unsorted) and self.gate is None:
            return Result(Rows(out), row_indx=empty(like, self.grouping.expert_ids.shape, torch.int32))
        return Result(Rows(out), pre)
