"""The machine code of Hopper's kernels for packed matrices, which compile without such a GPU."""

import pytest
import torch

pytest.importorskip("triton")

import triton

from safe_ragged import (
    moe_experts,
    quantize,
)
from safe_ragged.kernels.gemm import sm90
from tests.support.ahead_of_time import compile_only
from tests.support.hopper import TOKEN_COUNTS, layer, long_slices
from tests.support.layers import layer_inputs
from tests.support.machine_code import overwritten_operands, registers_and_stack, unwritten_reads, wgmma_faults
from tests.support.products import watching

pytestmark = pytest.mark.skipif(not sm90.IS_KNOWN_RELEASE, reason="needs a Triton that the kernels know")


@pytest.mark.any_triton
def test_tiles_of_256_rows_compile_and_fit():
    with compile_only("sm_90") as compiled, watching() as products:
        moe_experts(**long_slices("cpu"))
    assert [product.tiles.m for product in products[1:]] == [256] * 2
    for kernel in (kernel for kernel in compiled if kernel.name == "packed_matmul_kernel"):
        assert registers_and_stack(kernel)[1] <= 16 and kernel.metadata.shared <= 227 * 1024
        assert wgmma_faults(kernel) == []


@pytest.mark.any_triton
@pytest.mark.parametrize("kind", ["mxfp4", "zero_points", "fp8"])
def test_the_kernels_compile_and_fit(kind):
    """No more than a few scalars may spill, and programs must share an SM as their tiles say."""
    with compile_only("sm_90") as compiled:
        for n_tokens in TOKEN_COUNTS[:: 2 if kind == "mxfp4" else 4]:
            moe_experts(**layer(kind, n_tokens, "cpu"))
    matmuls = [kernel for kernel in compiled if kernel.name == "packed_matmul_kernel"]
    assert matmuls and not {"matmul_kernel", "batch_matmul_kernel"} & {kernel.name for kernel in compiled}
    for kernel in matmuls:
        registers, stack = registers_and_stack(kernel)
        programs = 2**16 // (registers * 32 * kernel.metadata.num_warps)
        assert stack <= 16 and programs * (kernel.metadata.shared + 1024) <= 228 * 1024
        assert wgmma_faults(kernel) == []


@pytest.mark.any_triton
@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_the_vector_kernel_spills_nothing(name):
    x, weights, w_up, w_down, *_ = layer_inputs("cpu", torch.bfloat16, 1, 2, 2, 1024, 768)
    with compile_only("sm_90") as compiled:
        moe_experts(x, torch.tensor([[0, 1]]), weights, quantize(w_up, name), quantize(w_down, name))
    assert [registers_and_stack(kernel)[1] for kernel in compiled if kernel.name == "byte_slot_kernel"] == [0, 0]


@pytest.mark.any_triton
@pytest.mark.parametrize("kind", ["mxfp4", "zero_points"])
def test_the_backward_pass_fits_shared_memory(kind):
    """In float16, the activation's gradient is stored in float32."""
    arguments = layer(kind, 20, "cpu")
    with compile_only("sm_90") as compiled, watching() as products:
        moe_experts(**arguments | {"x": arguments["x"].detach().requires_grad_()}).sum().backward()
    assert [product.kernel for product in products[2:]] == ["Hopper transposed"] * 2
    assert max(kernel.metadata.shared for kernel in compiled) <= 227 * 1024


@pytest.mark.any_triton
@pytest.mark.parametrize(("name", "n_tokens"), [("int4", 20), ("mxfp4", 80)])
def test_a_sum_of_one_step_stays_on_hopper_and_ptxas_compiles_it_rightly(name, n_tokens, monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **details: None)  # constants go to JSON
    x, weights, w_up, w_down, *_ = layer_inputs("cpu", torch.bfloat16, n_tokens, 2, 8, 256, 128)
    with compile_only("sm_90") as compiled:
        moe_experts(x, torch.randint(8, (n_tokens, 2)), weights, quantize(w_up, name), quantize(w_down, name))
    assert [wgmma_faults(kernel) for kernel in compiled if kernel.name == "packed_matmul_kernel"] == [[], []]


def test_a_descriptor_that_only_one_branch_writes_is_found():
    """The fault of ptxas 12.8, cut down. The sum is made from a register that only the other branch sets."""
    lines = ["@P0 BRA `(.L_x_1)", "UMOV UR8, 0x1", ".L_x_1:", "UIADD3.64 UR6, UR8, 0x2, URZ"]
    lines += [wgmma := "HGMMA.64x16x16.F32.BF16 R24, R60, gdesc[UR4], R24", "EXIT"]
    texts = [line if line.endswith(":") else f"/*0010*/ {line} ;" for line in lines]
    assert unwritten_reads("\n".join(texts)) == [wgmma]
    assert unwritten_reads("\n".join(texts[1:])) == []


def test_an_operand_that_is_overwritten_before_its_wait_is_found():
    product, wait = "QGMMA.64x64x32.F32.E4M3.E4M3 R24, R{}, gdesc[UR4], R24, gsb0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
    writes = [f"LOP3.LUT R{register}, R2, R3, RZ, 0xc0, !PT" for register in (63, 67, 68)]
    lines = [product.format(60), writes[0], product.format(64), wait, *writes]
    assert overwritten_operands("\n".join(f"/*0010*/ {line} ;" for line in lines)) == writes[:2]
