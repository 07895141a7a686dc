"""Programmatic dependent launch: on Hopper a kernel starts while the one before it ends."""

import triton
import triton.language as tl


@triton.jit
def await_inputs(OVERLAP: tl.constexpr):
    """Come first in a kernel: wait until the kernel before has finished, and let the next one be launched."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
