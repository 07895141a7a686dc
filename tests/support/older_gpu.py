"""Run the code that an older NVIDIA GPU would get, on a Hopper one.

Triton lowers every kernel for that GPU, with `mma.sync` and `cp.async` and without TMA, and holds it to that GPU's
shared memory. Only ptxas targets the real card. So the results test that code, and the times say only how it compares,
on this card, with a peer that is built from the same instructions. It patches private names of Triton.
"""

import os

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.compiler import compiler

from safe_ragged.kernels.runtime import device

SHARED_KIB = {80: 163, 86: 99, 89: 99}
"""By compute capability: what one program may use."""


def older_hardware(capability, sms):
    return device.Hardware("generic", sms, False, 1024 * SHARED_KIB[capability])


def run_as(capability):
    """For the rest of this process, which must not yet have launched a kernel."""
    real, assemble = torch.cuda.get_device_properties(), CUDABackend.make_cubin
    if real.major != 9:
        raise RuntimeError(f"running as sm_{capability} needs a Hopper GPU, got {real.name}")
    hardware = older_hardware(capability, real.multi_processor_count)
    # The cache would take these binaries for that GPU's own. A process that inherits the folder stays in it.
    folder, name = triton.knobs.cache.dir, f"as_sm_{capability}"
    triton.knobs.cache.dir = folder if folder.endswith(name) else os.path.join(folder, name)
    triton.runtime.driver.active.get_current_target = lambda: GPUTarget("cuda", capability, 32)
    CUDABackend.make_cubin = lambda self, ptx, metadata, options, _: assemble(self, ptx, metadata, options, 90)
    compiler.max_shared_mem = lambda _: 1024 * SHARED_KIB[capability]
    device._describe = lambda _: hardware
