"""Hopper's Gluon kernels. Without such a GPU they are only compiled."""

import pytest
import torch

pytest.importorskip("triton")

from safe_ragged import QuantizedWeights, moe_experts, quantize
from safe_ragged.formats import Gate
from safe_ragged.kernels import hopper
from safe_ragged.kernels.runtime import device, replay
from safe_ragged.weights import check_projection
from tests.conftest import poisoned_memory
from tests.support.accuracy import error
from tests.support.ahead_of_time import compile_only
from tests.support.layers import ACTIVATIONS, layer_inputs
from tests.support.machine_code import listing, registers_and_stack, unwritten_reads

pytestmark = pytest.mark.skipif(not hopper.IS_KNOWN_RELEASE, reason="needs a Triton that the kernels know")
on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="needs a Hopper GPU"
)

# The format and its options; the dtype, the widths and the activation. No width is a multiple of a tile.
KINDS = {
    "mxfp4": ("mxfp4", {}, torch.bfloat16, 448, 320, "clamped"),
    "int4": ("int4", {"group_size": 128}, torch.bfloat16, 640, 384, "swiglu"),
    "zero_points": ("int4", {"group_size": 32, "zero_points": True}, torch.float16, 352, 96, "geglu"),
    "fp8": ("fp8", {"quantize_input": True}, torch.bfloat16, 1152, 384, "swiglu"),
    "e8m0": ("fp8", {"quantize_input": "e8m0"}, torch.float16, 1024, 256, "geglu_tanh"),
}
# With 8 experts and k = 2, these take every kind of tile.
TOKEN_COUNTS = (1, 20, 80, 160, 700)


def layer(kind, n_tokens, where):
    """The arguments of `moe_experts`, with dropped and repeated slots, and an expert that is idle."""
    name, options, dtype, hidden, inner, activation = KINDS[kind]
    x, weights, w_up, w_down, b_up, b_down = layer_inputs(where, dtype, n_tokens, 2, 8, hidden, inner)
    ids = torch.randint(-1, 7, (n_tokens, 2), device=where)
    ids[0, 0] = 6
    matrices = {"w_up": quantize(w_up, name, **options), "w_down": quantize(w_down, name, **options)}
    others = {"x": x, "expert_ids": ids, "weights": weights, "b_up": b_up, "b_down": b_down}
    return matrices | others | {"activation": ACTIVATIONS[activation][0]}


def on_cpu(arguments, dtype):
    def moved(value):
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to("cpu", dtype) if is_float else value.to("cpu") if hasattr(value, "to") else value

    return {name: moved(value) for name, value in arguments.items()}


def suits(x, expert_ids, w_up, w_down, **others):
    up, down = (check_projection("w", w, "bias", None, x) for w in (w_up, w_down))
    return hopper.suits(x, expert_ids, up, down, Gate("swiglu"))


@on_hopper
@pytest.mark.sanitize
@pytest.mark.parametrize("n_tokens", TOKEN_COUNTS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_layer_is_as_accurate_as_the_pytorch_path_and_repeats(kind, n_tokens, monkeypatch):
    monkeypatch.setattr(device, "_describe", lambda where: device.Hardware("sm90", 2, True))  # many tiles for each
    monkeypatch.setattr(replay, "_plans", {})
    monkeypatch.setattr(replay, "_runs", {})
    arguments = layer(kind, n_tokens, "cuda")
    assert suits(**arguments)
    with poisoned_memory():
        got = moe_experts(**arguments)
    peer, exact = (moe_experts(**on_cpu(arguments, dtype)) for dtype in (got.dtype, torch.float64))
    assert error(got.cpu(), exact) <= 2 * error(peer, exact)
    assert all(torch.equal(moe_experts(**arguments), got) for _ in range(3))


@on_hopper
@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["mxfp4", "fp8"])
@pytest.mark.parametrize("n_tokens", [1, 160])
def test_nan_stays_in_its_token_and_ids_go_through_the_map(kind, n_tokens):
    arguments = layer(kind, n_tokens, "cuda")
    expected = moe_experts(**arguments)
    arguments["x"][1:2] = torch.nan
    expert_map = torch.tensor([*range(7, -1, -1), -1], device="cuda")
    got = moe_experts(**arguments | {"expert_ids": 7 - arguments["expert_ids"]}, expert_map=expert_map)
    expected[1:2] = torch.where((arguments["expert_ids"][1:2] >= 0).any(), torch.nan, 0)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@on_hopper
@pytest.mark.sanitize
@pytest.mark.parametrize("name", ["mxfp4", "int4"])
def test_every_code_and_scale_is_decoded_exactly(name):
    """The rows are the identity, so the product is the matrix. A NaN or an infinity takes its whole output."""
    from safe_ragged.kernels.hopper.layer import stage_rows
    from safe_ragged.kernels.hopper.matmul import project
    from safe_ragged.kernels.hopper.tiles import choose_tiles

    codes = torch.randint(256, (1, 256, 64), dtype=torch.uint8, device="cuda")
    if name == "mxfp4":
        scales = torch.arange(256, dtype=torch.uint8, device="cuda")[None, :, None].repeat(1, 1, 4)
        scales[:, 8:248] += torch.arange(4, dtype=torch.uint8, device="cuda")
        w = QuantizedWeights.from_mxfp4(codes, scales)
    else:
        zero_points = torch.randint(-(2**31), 2**31, (1, 32, 4), dtype=torch.int32, device="cuda")
        scales = torch.randn(1, 256, 4, device="cuda").bfloat16()
        w = QuantizedWeights.from_int4(codes.view(torch.int32), scales, zero_points=zero_points)
    x, ids = torch.eye(128, device="cuda").bfloat16(), torch.zeros(128, 1, dtype=torch.int32, device="cuda")
    projection = check_projection("w", w, "bias", None, x)
    rows, _, _, blocks, counters = stage_rows(x, ids, None, projection, True)
    tiles = choose_tiles(ids, projection, False)
    got, _ = project(rows, None, projection, blocks[tiles.m], counters, None, x.dtype, tiles)
    expected = w.dequantize(torch.bfloat16)[0]
    is_finite = expected.isfinite().all(0)
    assert torch.equal(got[:, is_finite], expected[:, is_finite]) and not got[:, ~is_finite].isfinite().any()


@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_compile_and_fit(kind):
    """No more than a few scalars may spill, and programs must share an SM as their tiles say."""
    with compile_only("sm_90") as compiled:
        for n_tokens in TOKEN_COUNTS if kind == "mxfp4" else TOKEN_COUNTS[::4]:
            moe_experts(**layer(kind, n_tokens, "cpu"))
    matmuls = [kernel for kernel in compiled if kernel.name == "hopper_matmul_kernel"]
    assert matmuls and not {"matmul_kernel", "batch_matmul_kernel"} & {kernel.name for kernel in compiled}
    for kernel in matmuls:
        registers, stack = registers_and_stack(kernel)
        programs = 2**16 // (registers * 32 * kernel.metadata.num_warps)
        assert stack <= 16 and programs * (kernel.metadata.shared + 1024) <= 228 * 1024


@pytest.mark.parametrize(("name", "n_tokens"), [("int4", 20), ("mxfp4", 80)])
def test_a_sum_of_one_step_stays_on_hopper_and_ptxas_compiles_it_rightly(name, n_tokens):
    x, weights, w_up, w_down, *_ = layer_inputs("cpu", torch.bfloat16, n_tokens, 2, 8, 256, 128)
    with compile_only("sm_90") as compiled:
        moe_experts(x, torch.randint(8, (n_tokens, 2)), weights, quantize(w_up, name), quantize(w_down, name))
    assert [unwritten_reads(listing(kernel)) for kernel in compiled if kernel.name == "hopper_matmul_kernel"] == [
        [],
        [],
    ]


def test_other_calls_go_to_the_portable_kernels(monkeypatch):
    arguments = layer("mxfp4", 20, "cpu")
    w_up = arguments["w_up"]
    with compile_only("sm_90"):
        assert suits(**arguments)
        for change in (
            {"x": arguments["x"].half()},
            {"w_up": w_up.dequantize(torch.bfloat16)},
            {"w_down": arguments["w_down"].dequantize(torch.bfloat16)},
            {"w_up": QuantizedWeights.from_mxfp4(w_up.values[:, ::2], w_up.scales[:, ::2])},
        ):
            assert not suits(**arguments | change)
        monkeypatch.setattr(hopper, "IS_KNOWN_RELEASE", False)
        assert not suits(**arguments)
