"""Pack the peers for the benchmarks' option `--peers DIR`, as one bundle for each of these names.

quant: vLLM's Triton and Marlin kernels, DeepGEMM, Humming and upstream.
flashinfer: its CuTe DSL layer. sonic: SonicMoE.

They are cut out of pinned wheels, for Python 3.12, PyTorch 2.11 and a Hopper GPU. This needs x86-64 Linux with pip,
strip, zstd and CUDA 13's nvcc, but no GPU. The archives hold other people's code, so keep DIR out of git.
"""

import argparse
import ast
import re
import shutil
import struct
import tempfile
from pathlib import Path

from .bundle import BUNDLES
from .pack_flashinfer import cut_flashinfer
from .wheels import extract, run, wheel

# vLLM does not import under this PyTorch, so these functions are cut out of its wheel and put behind VLLM_STUBS.
VLLM_LAYERS = "vllm/model_executor/layers/"
VLLM_FUNCTIONS = {
    "fused_moe/fused_moe.py": """write_zeros_to_output fused_moe_kernel_gptq_awq fused_moe_kernel
        invoke_fused_moe_wna16_triton_kernel invoke_fused_moe_triton_kernel get_config_file_name get_moe_configs
        _ensure_block_size_k_divisible get_moe_wna16_block_config should_moe_wna16_use_cuda get_default_config""",
    "fused_moe/utils.py": "enable_swap_ab _count_expert_num_tokens count_expert_num_tokens",
    "fused_moe/deep_gemm_utils.py": """apply_expert_map _fwd_kernel_ep_scatter_1 _fwd_kernel_ep_scatter_2 ep_scatter
        _fwd_kernel_ep_gather ep_gather""",
    "quantization/utils/fp8_utils.py": """_silu_mul_per_token_group_quant_fp8_colmajor
        silu_mul_per_token_group_quant_fp8_colmajor""",
    "quantization/utils/marlin_utils.py": "get_scale_perms marlin_permute_scales",
    "quantization/utils/marlin_utils_test.py": "marlin_permute_weights get_weight_perm",
    "quantization/utils/marlin_utils_fp4.py": """mxfp4_marlin_process_scales nvfp4_marlin_process_scales
        nvfp4_marlin_process_global_scale""",
    "fused_moe/moe_fused_mul_sum.py": "moe_fused_mul_sum_kernel _heuristic_config moe_fused_mul_sum",
}
VLLM_STUBS = """# Extracted from vLLM 0.35.0 (Apache-2.0). The header stubs vLLM's platform layer for one Hopper GPU.
import functools, json, math, os, types
from typing import Any
import numpy as np, torch, triton, triton.language as tl
from torch._subclasses.fake_tensor import FakeTensor
NS = types.SimpleNamespace
envs = NS(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=None)
logger = NS(info_once=lambda *a, **k: None, warning_once=lambda *a, **k: None)
current_platform = NS(is_cuda=lambda: True, get_device_capability=lambda i: (9, 0), is_rocm=lambda: False,
    is_device_capability=lambda c: c == 90, is_device_capability_family=lambda c: c == 90,
    fp8_dtype=lambda: torch.float8_e4m3fn, is_fp8_fnuz=lambda: False)
next_power_of_2 = triton.next_power_of_2
resolve_moe_use_td = moe_use_td_hw_supported = is_deep_gemm_e8m0_used = lambda: False
warn_if_moe_use_td_ineffective = lambda *a, **k: None
DEVICE_NAME = None
get_device_name_as_file_name = lambda: DEVICE_NAME or torch.cuda.get_device_name().replace(" ", "_")
GPTQ_MARLIN_TILE = 16
def set_triton_allocator(device):
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, device=device, dtype=torch.int8))
"""

# The two Marlin modules that are timed: bfloat16 times int4, or times MXFP4 and NVFP4, by scalar type id.
MARLIN = re.compile(rb"\.entry \w*MarlinILl1125899906909960ELl(1125899907892224|562949953487106)E")
FATBIN_WITH_PTX_FIRST = re.compile(rb"(?s)\x50\xed\x55\xba\x01\x00\x10\x00.{8}(?=\x01\x00)")


def cut(vllm, path, names):
    """The source of these functions in one of vLLM's files."""
    source = vllm.read(VLLM_LAYERS + path).decode()
    lines = source.splitlines()
    found = [n for n in ast.parse(source).body if isinstance(n, ast.FunctionDef) and n.name in names]
    assert {n.name for n in found} == set(names), f"{path} lacks one of {names}"
    texts = ["\n".join(lines[min(d.lineno for d in [n, *n.decorator_list]) - 1 : n.end_lineno]) for n in found]
    return f"\n\n# ---- verbatim from vllm 0.35.0 {path}\n" + "\n\n\n".join(texts) + "\n"


def compile_marlin(library, nvcc):
    """Compile Marlin's PTX for sm_90 with the wheel's own compiler version, and store the result in the PTX's place.

    The wheel has only sm_80 code, which Hopper cannot run, and PTX 9.2, which a CUDA 13.0 driver cannot compile.
    """
    data, done = bytearray(library.read_bytes()), 0
    with tempfile.TemporaryDirectory() as tmp:
        extract(nvcc, tmp, under="nvidia/cu13/bin/", keep=["ptxas"])
        ptx, cubin = Path(tmp, "in.ptx"), Path(tmp, "out.cubin")
        for at in [match.end() for match in FATBIN_WITH_PTX_FIRST.finditer(data)]:
            header, padded, size = struct.unpack_from("<IQI", data, at + 4)
            source, end = run("zstd", "-dc", input=data[at + header : at + header + size]), at + header + padded
            if MARLIN.search(source):
                print("compiling", source.count(b".entry"), "Marlin kernels", flush=True)
                ptx.write_bytes(source.rstrip(b"\0"))
                run(Path(tmp, "ptxas"), "-arch=sm_90", ptx, "-o", cubin)
                code, room = run("zstd", "-c", "--no-check", cubin), end - at - 64
                assert len(code) <= room
                entry = data[end : end + 64]  # the header of the sm_80 code that follows
                struct.pack_into("<QI", entry, 8, room, len(code))
                struct.pack_into("<I", entry, 28, 90)
                struct.pack_into("<Q", entry, 56, cubin.stat().st_size)
                data[at:end], done = entry + code.ljust(room, b"\0"), done + 1
    assert done == 2, f"found {done} Marlin modules"
    library.write_bytes(data)


def cut_quant(wheels, work):
    vllm, moe = wheel(wheels, "vllm", "0.35.0"), work / "vllm_moe"
    extract(vllm, moe, under="vllm/", keep=["_moe_C_stable_libtorch.abi3.so", "scalar_type.py"])
    compile_marlin(moe / "_moe_C_stable_libtorch.abi3.so", wheel(wheels, "nvidia_cuda_nvcc", "13.2.78"))
    extract(vllm, moe / "configs", under=VLLM_LAYERS + "fused_moe/configs/", keep=["*NVIDIA_H100*", "*NVIDIA_H200*"])
    (moe / "__init__.py").write_text(
        VLLM_STUBS + "".join(cut(vllm, p, n.split()) for p, n in VLLM_FUNCTIONS.items()), "utf-8"
    )
    extract(vllm, work, under="vllm/third_party/", keep=["deep_gemm/*"])
    run("strip", "--strip-debug", work / "deep_gemm/_C_extension.abi3.so")
    extract(wheel(wheels, "humming_kernels", "0.1.21.post1"), work, keep=["humming/*"])
    extract(wheel(wheels, "tokenspeed_triton_kernels", "1.0.0.post20260510"), work)


def cut_sonic(wheels, work):
    extract(wheel(wheels, "nvidia_cutlass_dsl_libs_base", "4.4.2"), work, drop=["*.a"])
    extract(wheel(wheels, "nvidia_cutlass_dsl", "4.4.2"), work)
    extract(wheel(wheels, "sonic_moe", "0.1.2.post1"), work)
    extract(wheel(wheels, "quack_kernels", "0.3.11"), work)
    extract(wheel(wheels, "apache_tvm_ffi", "0.1.9"), work, drop=["tvm_ffi/3rdparty/*", "tvm_ffi/src/*"])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.pack", description=__doc__)
    parser.add_argument("dir", type=Path, metavar="DIR")
    parser.add_argument("--wheels", type=Path, help="reuse the wheels in this folder, and keep new ones there")
    parser.add_argument("--only", nargs="+", choices=BUNDLES, default=BUNDLES, help="the bundles to make")
    arguments = parser.parse_args()
    cuts = {"quant": cut_quant, "flashinfer": cut_flashinfer, "sonic": cut_sonic}
    with tempfile.TemporaryDirectory() as tmp:
        for name in arguments.only:
            cuts[name](arguments.wheels or Path(tmp, "wheels"), Path(tmp, name))
            archive = Path(shutil.make_archive(arguments.dir / name / name, "xztar", Path(tmp, name)))
            print(f"wrote {archive}, {archive.stat().st_size / 2**20:.1f} MiB", flush=True)


if __name__ == "__main__":
    main()
