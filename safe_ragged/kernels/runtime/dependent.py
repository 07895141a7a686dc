"""Programmatic dependent launch: on Hopper a kernel starts while the one before it ends, or runs beside it.

A kernel that moves rows needs memory and a matmul needs tensor cores, so the two can share the SMs. The launcher of
such a row kernel takes `neighbour`. It allocates its result, calls `neighbour`, and launches at once. In that order its
result cannot lie in memory that the matmul still reads, and nothing comes between the two kernels.
"""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

# For the loads of a kernel beside a matmul. Without a wait, nothing promises that L1 has dropped an old value.
PAST_L1 = tl.constexpr(".cg")

Neighbour = Callable[[], bool]
"""Launches the matmul, and says whether there was a kernel to launch."""


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Come first in a kernel: wait until the kernel before has finished, and let the next one be launched."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def await_neighbour(OVERLAP: tl.constexpr):
    """Come last in a kernel beside a matmul, in place of `await_inputs`: whoever waits for it then waits for both."""
    if OVERLAP:
        if (tl.program_id(0) == tl.num_programs(0) - 1) & (tl.program_id(1) == tl.num_programs(1) - 1):
            tl.extra.cuda.gdc_wait()


def side_by_side(matmul: Callable[[], Tensor], move_rows: Callable[[Neighbour], Tensor]) -> tuple[Tensor, Tensor]:
    """Return both results. `move_rows` must not read the matmul's, and that must launch a kernel unless it is empty.

    The row kernel need not wait for its inputs, because the matmul lets it start only after its own wait.
    """
    products = []

    def neighbour() -> bool:
        products.append(matmul())
        return products[0].numel() > 0

    moved = move_rows(neighbour)
    return products[0], moved
