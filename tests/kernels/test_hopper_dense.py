"""Hopper's Gluon kernels for 16-bit matrices. Without such a GPU they are only compiled."""

import pytest
import torch

pytest.importorskip("triton")

import safe_ragged
from safe_ragged import LoRA, moe_experts, quantize
from safe_ragged.kernels.gemm import sm90
from tests.support.accuracy import assert_agree, assert_as_accurate_as_pytorch, error, outputs_and_gradients
from tests.support.ahead_of_time import compile_only
from tests.support.layers import ACTIVATIONS, layer_inputs, loop, ours
from tests.support.machine_code import listing, registers_and_stack, unwritten_reads
from tests.support.poison import poisoned_memory
from tests.support.products import HOPPER, kernels_for, on_hardware

pytestmark = pytest.mark.skipif(not sm90.IS_KNOWN_RELEASE, reason="needs a Triton that the kernels know")

# The activation, the dtype, the widths, whether the matrices are transposed, and whether there are biases.
KINDS = {
    "whole_tiles": ("swiglu", torch.bfloat16, 512, 256, True, False),
    "interleaved": ("clamped_offset", torch.bfloat16, 320, 448, False, True),
    "float16": ("geglu", torch.float16, 192, 64, False, False),
    "halves": ("geglu_tanh", torch.bfloat16, 320, 384, True, True),
    "half_boxes": ("swiglu", torch.bfloat16, 192, 160, True, True),
}
SIZES = [131, 0, 9, 64, 300, 1, 128]


@pytest.fixture
def few_programs():
    """Each takes many tiles, and so goes round its ring."""
    yield from with_programs(3)


@pytest.fixture(params=[3, 100, 300])
def any_programs(request):
    """Of 300, most get no SM until the others have ended."""
    yield from with_programs(request.param)


def with_programs(count):
    with on_hardware(HOPPER._replace(sms=count)), poisoned_memory():
        yield


def layer(kind, where, n_tokens=500):
    """The ids, with dropped and repeated slots and an idle expert, and the layer's inputs."""
    _, dtype, hidden, inner, transposed, has_biases = KINDS[kind]
    inputs = layer_inputs(where, dtype, n_tokens, 2, 6, hidden, inner, transposed=transposed)
    ids = torch.randint(-1, 5, (n_tokens, 2), device=where)
    return torch.where(ids == 3, 0, ids), inputs[: 6 if has_biases else 4]


def factors_for(matrices, rank):
    return [
        w.new_empty(len(w), *shape).normal_(std=0.1)
        for w in matrices
        for shape in ((w.shape[1], rank), (rank, w.shape[2]))
    ]


def adapted(ids, activation, **options):
    def run(a_up, b_up, a_down, b_down, *inputs):
        return ours(ids, activation, lora_up=LoRA(a_up, b_up), lora_down=LoRA(a_down, b_down), **options)(*inputs)

    return run


def merged(ids, activation):
    def run(a_up, b_up, a_down, b_down, x, weights, w_up, w_down, *biases):
        return loop(ids, activation)(x, weights, w_up + a_up @ b_up, w_down + a_down @ b_down, *biases)

    return run


@pytest.mark.hopper
@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize(
    ("n_in", "n_out", "transposed"),
    [(64, 512, False), (448, 320, True), (256, 128, False), (64, 4160, True), (96, 288, False)],
)
def test_products_of_integers_are_exact(few_programs, n_in, n_out, transposed, gathers):
    """Rows after the last slice are NaN, and some indices lie outside `x`."""

    def integers(*shape):
        return (torch.randint(-1, 2, shape) * (torch.rand(shape) < 0.3)).bfloat16()

    def run(where):
        metadata = safe_ragged.make_ragged_tensor_metadata(torch.tensor(SIZES, device=where), 700)
        options = {"gather_indx": gather.to(where)} if gathers else {}
        return outputs_and_gradients(
            lambda x, w, bias: safe_ragged.ragged_matmul(x, w, metadata, bias=bias, **options),
            [tensor.to(where) for tensor in (x, w, bias)],
            grad.to(where),
        )

    x, bias, grad, gather = (
        integers(700, n_in),
        integers(7, n_out),
        integers(700, n_out),
        torch.randperm(700).int() - 70,
    )
    w = integers(7, n_out, n_in).mT if transposed else integers(7, n_in, n_out)
    x[sum(SIZES) :] = grad[sum(SIZES) :] = torch.nan
    gather[::50] = 700
    for _ in range(2):
        torch.testing.assert_close([got.cpu() for got in run("cuda")], run("cpu"), rtol=0, atol=0)


@pytest.mark.hopper
@pytest.mark.parametrize("gathers", [False, True])
def test_long_slices_and_sums_are_exact(any_programs, gathers):
    """They have several groups of tiles, and programs wait for each other between waves."""
    from safe_ragged.kernels.gemm.sm90.dense.scheduler import LONG_SLICE, LONG_SUM

    sizes, n_in = [2250, 70, LONG_SLICE.value + 2700, 0, 3100], 64 * LONG_SUM.value
    x, w = (torch.randint(-1, 2, shape, device="cuda").bfloat16() for shape in ((sum(sizes), n_in), (5, n_in, 2368)))
    metadata = safe_ragged.make_ragged_tensor_metadata(torch.tensor(sizes, device="cuda"), len(x))
    gather = torch.randperm(len(x), device="cuda").int() if gathers else None
    slices = (x[gather] if gathers else x).float().split(sizes)
    expected = torch.cat([rows @ matrix for rows, matrix in zip(slices, w.float(), strict=True)]).bfloat16()
    for _ in range(2):
        assert torch.equal(safe_ragged.ragged_matmul(x, w, metadata, gather_indx=gather), expected)


@pytest.mark.hopper
@pytest.mark.parametrize("kind", KINDS)
def test_the_layer_is_as_accurate_as_pytorch_and_repeats(few_programs, kind):
    (ids, inputs), (activation, plain) = layer(kind, "cuda"), ACTIVATIONS[KINDS[kind][0]]
    assert_as_accurate_as_pytorch(ours(ids, activation), loop(ids, plain), inputs)
    first, *others = (outputs_and_gradients(ours(ids, activation), inputs, inputs[0]) for _ in range(3))
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


@pytest.mark.hopper
@pytest.mark.sanitize
@pytest.mark.parametrize("gated", [False, True])
def test_mapped_experts_with_float32_weights_at_changing_token_counts(few_programs, gated):
    activation, plain = ACTIVATIONS["swiglu"] if gated else ("relu2", lambda pre: pre.relu() ** 2)
    x, weights, *parameters = layer_inputs("cuda", torch.bfloat16, 500, 2, 4, 192, 320, gated=gated)
    ids, expert_map = torch.randint(6, (500, 2), device="cuda"), torch.tensor([2, -1, 0, 3, -1, 1], device="cuda")
    for n in (500, 333, 401):
        mapped = ours(ids[:n], activation, expert_map=expert_map)
        inputs = [x[:n], weights[:n].float(), *parameters]
        assert_as_accurate_as_pytorch(mapped, loop(expert_map[ids[:n]], plain), inputs)


@pytest.mark.hopper
@pytest.mark.sanitize
@pytest.mark.parametrize("is_pair", [False, True])
def test_widths_that_end_inside_a_box_reach_no_neighbour(few_programs, is_pair):
    """An expert's linear half lies next to its gate, and to the gate of the next expert, which is idle and NaN."""
    (ids, inputs), (activation, plain) = layer("half_boxes", "cuda"), ACTIVATIONS["swiglu" if is_pair else "clamped"]
    for parameter in inputs[2:]:
        parameter[3] = torch.nan
    x, weights, w_up, w_down, b_up, b_down = inputs
    if is_pair:
        w_up, b_up = (tuple(half.clone() for half in its.chunk(2, -1)) for its in (w_up, b_up))
    got = ours(ids, activation)(x, weights, w_up, w_down, b_up, b_down)
    peer, exact = (loop(ids, plain)(*(it.to(dtype) for it in inputs)) for dtype in (x.dtype, torch.float64))
    assert error(got, exact) <= 2 * error(peer, exact)


@pytest.mark.hopper
@pytest.mark.parametrize(("kind", "rank"), [("whole_tiles", 8), ("interleaved", 72), ("float16", 16)])
def test_lora_is_as_accurate_as_merging(few_programs, kind, rank):
    (ids, inputs), (activation, plain) = layer(kind, "cuda"), ACTIVATIONS[KINDS[kind][0]]
    inputs = [*factors_for(inputs[2:4], rank), *inputs]
    assert_as_accurate_as_pytorch(adapted(ids, activation), merged(ids, plain), inputs)


@pytest.mark.hopper
def test_an_interleaved_gate_trains_with_a_last_box_outside_the_matrix(few_programs):
    (ids, inputs), (activation, plain) = layer("half_boxes", "cuda"), ACTIVATIONS["clamped"]
    inputs = [*factors_for(inputs[2:4], 16), *inputs]
    assert_as_accurate_as_pytorch(adapted(ids, activation), merged(ids, plain), inputs)


@pytest.mark.hopper
@pytest.mark.parametrize("kind", KINDS)
def test_a_token_has_the_bits_that_the_kernels_for_small_batches_give(kind):
    (ids, inputs), activation = layer(kind, "cuda"), ACTIVATIONS[KINDS[kind][0]][0]
    factors = factors_for(inputs[2:4], 16)
    for function, first in ((ours, []), (adapted, factors)):
        whole, part = (
            function(ids[:n], activation, batch_invariant=True)(*first, inputs[0][:n], inputs[1][:n], *inputs[2:])
            for n in (500, 20)
        )
        assert torch.equal(whole[:20], part)


@pytest.mark.hopper
@pytest.mark.sanitize
def test_unpacked_ranges_of_experts_take_their_own_factors(few_programs, monkeypatch):
    monkeypatch.setattr(sm90.packed, "MAX_HOPPER_SLOTS", 0)
    ids, (x, weights, *matrices) = layer("whole_tiles", "cuda")
    packed, factors = [quantize(w, "mxfp4") for w in matrices], factors_for(matrices, 16)
    got, expected = (
        outputs_and_gradients(
            lambda *leaves, ws=ws: adapted(ids, "swiglu")(*leaves, *ws), [*factors, x, weights], torch.ones_like(x)
        )
        for ws in (packed, [w.dequantize(x.dtype) for w in packed])
    )
    assert torch.equal(got[0], expected[0])
    for mine, theirs in zip(got, expected, strict=True):
        assert_agree(mine, theirs)


@pytest.mark.hopper
@pytest.mark.sanitize
def test_sorted_rows_after_the_last_slice_are_never_read(few_programs):
    x, _, *matrices = layer_inputs("cuda", torch.bfloat16, 700, 1, len(SIZES), 512, 256, transposed=True)[:4]
    counts, n_rows = torch.tensor(SIZES, device="cuda"), sum(SIZES)
    x[n_rows:] = torch.nan
    ids = torch.repeat_interleave(counts)[:, None]
    got = outputs_and_gradients(lambda x, *ws: safe_ragged.sorted_experts(x, counts, *ws), [x, *matrices], x)
    whole = outputs_and_gradients(
        lambda x, *ws: ours(ids)(x, ids * 0 + x.new_ones(1), *ws), [x[:n_rows], *matrices], x[:n_rows]
    )
    assert not got[0][n_rows:].any() and not got[1][n_rows:].any()
    torch.testing.assert_close([got[0][:n_rows], got[1][:n_rows], *got[2:]], whole, rtol=0, atol=0)


def compiled_for(function, inputs):
    with compile_only("sm_90") as compiled:
        function(*inputs)
        outputs_and_gradients(function, inputs, torch.zeros_like(inputs[0]))
    return compiled


@pytest.mark.parametrize("kind", ["whole_tiles", pytest.param("interleaved", marks=pytest.mark.any_triton)])
def test_the_kernels_compile_and_fit(kind):
    """Only the epilogue that goes back through the gate may spill, and no product may wait for the one before."""
    ids, inputs = layer(kind, "cpu")
    compiled = compiled_for(ours(ids, ACTIVATIONS[KINDS[kind][0]][0]), inputs)
    products = [kernel for kernel in compiled if "wgmma" in kernel.asm["ptx"]]
    assert [kernel.name for kernel in products] == [
        f"dense_{name}_kernel" for name in 5 * ["matmul"] + ["weight_grad", "matmul", "weight_grad"]
    ]
    assert all(kernel.metadata.shared <= 227 * 1024 for kernel in products)
    stacks, listings = [registers_and_stack(kernel)[1] for kernel in products], list(map(listing, products))
    assert all(code.count("HGMMA") == 4 * code.count("WARPGROUP.DEPBAR") > 0 for code in listings)
    assert stacks.pop(4) <= 160 and max(stacks) <= 32
    assert [read for code in listings for read in unwritten_reads(code)] == []


def test_other_calls_go_to_the_portable_kernels(monkeypatch):
    def takes_hopper(ids, x, weights, w_up, w_down):
        return [name == "Hopper 16-bit" for name in kernels_for(moe_experts, x, ids, weights, w_up, w_down)]

    ids, (x, weights, w_up, w_down) = layer("whole_tiles", "cpu")
    assert takes_hopper(ids, x, weights, w_up, w_down) == [True, True]
    assert takes_hopper(ids[:100], x[:100], weights[:100], w_up, w_down) == [False, False]
    assert takes_hopper(ids, x[:, :496], weights, w_up[:, :496], w_down[..., :496]) == [False, False]
    assert takes_hopper(ids, x, weights, w_up[..., :192], w_down[:, :96]) == [True, True]
    assert takes_hopper(ids, x[:, :480], weights, w_up[:, :480], w_down[..., :480]) == [False, True]
    assert takes_hopper(ids, x.T.contiguous().T, weights, w_up, w_down) == [False, True]
    monkeypatch.setattr(sm90, "IS_KNOWN_RELEASE", False)
    assert takes_hopper(ids, x, weights, w_up, w_down) == [False, False]
