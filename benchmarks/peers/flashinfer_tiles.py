"""The variants of FlashInfer's two matmuls for Hopper, as its autotuner lists them."""

from itertools import product
from typing import NamedTuple

KS, N_SMS = (4, 8), 132  # both are compiled in


class Up(NamedTuple):
    m: int
    n: int
    swizzle: int

    def name(self, k):
        return "up_" + "_".join(map(str, (k, *self)))


class Down(NamedTuple):
    m: int
    n: int
    cluster: int
    along_m: bool
    atomic: bool
    """Whether it adds a token's slots itself, in bfloat16. That is FlashInfer's default, and vLLM turns it off."""

    def name(self, k):
        return "down_" + "_".join(map(str, (k, *self)))


UP = [Up(*it) for it in product((64, 128), (256, 192, 128, 64), (1, 8, 16))]
DOWN = [Down(*it) for it in product((64, 128), (256, 128, 64), (1, 2), (False, True), (False, True))]
DOWN = [it for it in DOWN if it.m == 128 or not (it.n == 256 or it.along_m)]
