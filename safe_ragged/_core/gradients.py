"""Which gradients a backward pass is asked for, and how it returns them."""

from typing import NamedTuple

from torch import Tensor

Gradients = tuple[Tensor | None, ...]
"""One entry for each of `needs`, which is None where that is false."""


class Needs(NamedTuple):
    """The `needs` of the expert layer. The last four are LoRA's factors."""

    x: bool
    weights: bool
    w_up: bool
    w_down: bool
    b_up: bool
    b_down: bool
    up_a: bool = False
    up_b: bool = False
    down_a: bool = False
    down_b: bool = False

    @property
    def pre(self) -> bool:
        """Whether one of them comes from the gradient of the pre-activation."""
        return self.x or self.w_up or self.b_up or self.up_a or self.up_b
