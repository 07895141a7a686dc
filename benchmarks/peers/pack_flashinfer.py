"""Compile FlashInfer's expert layer for Hopper into two libraries, since FlashInfer would compile it in each process.

One has its sort and sum, and the other each matmul that its autotuner tries.
As a program, this file compiles the latter.
"""

import os
import re
import shutil
import sys
import tempfile
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

from .flashinfer_tiles import DOWN, KS, N_SMS, UP
from .wheels import extract, run, wheel

TVM_FFI = "0.1.11"
BACKEND = "csrc/fused_moe/trtllm_backend/trtllm_fused_moe_routing_"
PARTS = ("custom_entry", "custom_block", "custom_cluster", "custom_cluster_large", "common")
SOURCES = [
    *(f"{BACKEND}{name}.cu" for name in PARTS),
    "csrc/moe_utils_binding.cu",
    "csrc/nv_internal/tensorrt_llm/kernels/cuteDslKernels/moeUtils.cu",
    *(f"csrc/nv_internal/cpp/common/{name}.cpp" for name in ("envUtils", "logger", "stringUtils", "tllmException")),
]
INCLUDES = [
    "include",
    "cccl/cub",
    "cccl/libcudacxx/include",
    "cccl/thrust",
    "csrc",
    "cutlass/include",
    "cutlass/tools/util/include",
    "spdlog/include",
    "csrc/nv_internal",
    "csrc/nv_internal/include",
    "csrc/nv_internal/tensorrt_llm/cutlass_extensions/include",
    "csrc/nv_internal/tensorrt_llm/kernels/cutlass_kernels/include",
    "csrc/nv_internal/tensorrt_llm/kernels/cutlass_kernels",
]
FLAGS = """-std=c++17 -O3 -use_fast_math -DNDEBUG -DENABLE_BF16 -DENABLE_FP8 -DENABLE_FP4 -w --expt-relaxed-constexpr
    -static-global-template-stub=false"""
# FlashInfer downloads two headers, of which the sort takes only these names.
HEADERS = {"DtypeDecl.h": "Dtype { Bfloat16, E4m3, Fp16, Fp32 }", "SfLayoutDecl.h": "SfLayout { Linear }"}
# Leave out the variants that a sort of given ids among up to 128 experts never runs. They compile slowly.
POLICIES = "include/flashinfer/trtllm/fused_moe/RoutingCustomPolicy.cuh"
CUTS = [
    (POLICIES, r"(?=if \(data.mNumExperts <= First::kExperts)", "if constexpr (First::kExperts <= 128) "),
    (
        POLICIES,
        r"(?s)(void dispatchRoutingPolicy\(.*?\{).*?\n\}",
        r'\1 fn(NoOpPreprocess{}, SoftmaxPostprocess{}, ""); }',
    ),
    ("csrc/moe_utils_binding.cu", r"routingDeepSeek::run\(", "runPostTopKPipeline("),
]


def _compile_sort(data, site, library):
    for name, enum in HEADERS.items():
        path = data / "include/flashinfer/trtllm/batched_gemm/trtllmGen_bmm_export/trtllm/gen" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#pragma once\nnamespace batchedGemm::trtllm::gen {{ enum class {enum}; }}\n")
    for name, pattern, replacement in CUTS:
        text, count = re.subn(pattern, replacement, (data / name).read_text("utf-8"))
        assert count == 1, f"{name} has {pattern} {count} times"
        (data / name).write_text(text, "utf-8")
    nvcc = ["nvcc", "-gencode=arch=compute_90a,code=sm_90a", "-Xcompiler=-fPIC"]
    includes = [f"-I{path}" for path in (site / "tvm_ffi/include", *(data / name for name in INCLUDES))]

    def compile(name):
        run(*nvcc, *FLAGS.split(), *includes, "-c", data / name, "-o", data / f"{name}.o")
        return data / f"{name}.o"

    with ThreadPoolExecutor(max(os.cpu_count() // 2, 1)) as pool:
        run(*nvcc, "-shared", *pool.map(compile, SOURCES), f"-L{site}/tvm_ffi/lib", "-ltvm_ffi", "-o", library)


def _compile_matmuls(package, folder):
    """Import only the two matmuls' modules: FlashInfer as a whole needs many more packages."""
    for name in ("", ".cute_dsl", ".fused_moe", ".fused_moe.cute_dsl"):
        module = sys.modules[f"flashinfer{name}"] = types.ModuleType(f"flashinfer{name}")
        module.__path__ = [package + name.replace(".", "/")]
    sys.modules |= {f"flashinfer.{name}": mock.MagicMock() for name in ("utils", "jit.moe_utils")}
    sys.modules["flashinfer.api_logging"] = types.SimpleNamespace(flashinfer_api=lambda function: function)
    from cutlass import BFloat16
    from flashinfer.fused_moe.cute_dsl import sm90_contiguous_gather_grouped_gemm_act_fusion as up
    from flashinfer.fused_moe.cute_dsl import sm90_contiguous_grouped_gemm_finalize_fusion as down

    swiglu = up.ActivationType.Swiglu.value, up.DEFAULT_SWIGLU_ALPHA, up.DEFAULT_SWIGLU_BETA, up.DEFAULT_SWIGLU_LIMIT
    examples = [256] * 14  # of sizes and addresses, which are no part of the code
    for k in KS:
        for it in UP:
            options = it[:2], (1, 1), k, it.swizzle, False, True, *swiglu, None, None
            compiled = up._get_compiled_gather_kernel(*examples[:12], N_SMS, 0, BFloat16, BFloat16, *options)
            compiled.export_to_c(f"{folder}/{it.name(k)}.o", it.name(k))
        for it in DOWN:
            options = it[:2], (1, it.cluster), k, it.atomic, it.along_m, True
            compiled = down._get_compiled_finalize_kernel(
                *examples, N_SMS // it.cluster, 0, BFloat16, BFloat16, *options
            )
            compiled.export_to_c(f"{folder}/{it.name(k)}.o", it.name(k))


def cut_flashinfer(wheels, work):
    extract(wheel(wheels, "apache_tvm_ffi", TVM_FFI), work, drop=["tvm_ffi/3rdparty/*", "tvm_ffi/src/*"])
    (out := work / "flashinfer_moe").mkdir()
    (out / "__init__.py").touch()
    with tempfile.TemporaryDirectory() as tmp:
        site, package = Path(tmp, "site"), Path(tmp, "flashinfer")
        kept = ["*.py", *(f"data/{name}/*" for name in INCLUDES)]
        extract(wheel(wheels, "flashinfer_python", "0.7.6.post1"), package, under="flashinfer/", keep=kept)
        extract(wheel(wheels, "nvidia_cublas", "13.1.0.3"), package / "data", under="nvidia/cu13/", keep=["include/*"])
        compilers = "nvidia-cutlass-dsl==4.8.0", f"apache-tvm-ffi=={TVM_FFI}"
        run(sys.executable, "-m", "pip", "install", "-t", site, *compilers)
        print("compiling FlashInfer's sort", flush=True)
        _compile_sort(package / "data", site, out / "sort.so")
        print("compiling", len(KS) * len(UP + DOWN), "matmuls of FlashInfer", flush=True)
        paths = site, site / "nvidia_cutlass_dsl/dsl_packages", Path(__file__).parents[2]
        environment = f"PYTHONPATH={os.pathsep.join(map(str, paths))}", "CUTE_DSL_ARCH=sm_90a"
        run("env", *environment, sys.executable, "-m", __name__, package, tmp)
        shutil.copy(site / "nvidia_cutlass_dsl/cu12/lib/libcute_dsl_runtime.so", out)
        libraries = f"-L{out}", f"-L{site}/tvm_ffi/lib", "-lcute_dsl_runtime", "-ltvm_ffi", "-Wl,-rpath,$ORIGIN,-z,defs"
        run("gcc", "-shared", *Path(tmp).glob("*.o"), *libraries, "-o", out / "matmuls.so")


if __name__ == "__main__":
    _compile_matmuls(*sys.argv[1:])
