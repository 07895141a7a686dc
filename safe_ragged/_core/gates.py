"""The activations that the kernels fuse."""

from typing import NamedTuple


class Gate(NamedTuple):
    """An activation that the kernels fuse. `alpha` and `limit` belong to "clamped_swiglu"."""

    kind: str
    alpha: float = 0.0
    limit: float = 0.0

    @property
    def n_parts(self) -> int:
        """The columns that make one output: a gate and a linear one, except in "relu2"."""
        return 1 if self.kind == "relu2" else 2

    @property
    def interleaved(self) -> bool:
        """Whether gate and linear columns alternate. Otherwise the gate is the first half."""
        return self.kind == "clamped_swiglu"
