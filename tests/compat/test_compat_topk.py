"""`compat.topk` against its definition, against upstream's reference, and on a GPU against upstream's kernels."""

import dataclasses
import io

import pytest
import torch

from safe_ragged import compat
from safe_ragged.compat import installation
from safe_ragged.compat.upstream import found
from tests.support import oracle

needs_best_first = pytest.mark.skipif(found.generation != "matmul", reason="needs upstream from 3.7 on")


def order_of(result):
    return {name: tensor.tolist() for name, tensor in vars(result.mask_metadata).items()}


def check_against_definition(function, logits, k, apply_softmax=True, y_indx=None, n_rows=None):
    logits = logits.requires_grad_()
    result = function(logits, k, apply_softmax=apply_softmax, y_indx=y_indx, n_rows=n_rows)
    n_kept = len(logits) if n_rows is None else int(n_rows)
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, :k] if y_indx is None else y_indx.long()
    weights = logits[:n_kept].gather(1, ids[:n_kept])
    weights = weights.float().softmax(1).to(logits.dtype) if apply_softmax else weights
    routing = oracle.routing(torch.cat([ids[:n_kept], torch.full_like(ids[n_kept:], -1)]), logits.shape[1])

    assert type(result) is compat.SparseMatrix
    assert result.indx.dtype == (torch.int16 if y_indx is None else y_indx.dtype)
    assert {tensor.dtype for tensor in vars(result.mask_metadata).values()} == {torch.int32}
    assert result.indx[:n_kept].tolist() == ids[:n_kept].tolist()
    assert order_of(result) == {
        "col_sum": routing["slice_sizes"],
        "col_sorted_indx": routing["scatter_indx"],
        "row_sorted_indx": [row for rows in routing["row_indx"] for row in rows],
    }
    kept = result.vals if n_rows is None else result.vals[:n_kept]
    torch.testing.assert_close(kept, weights)
    grad = torch.randn_like(weights.T, memory_format=torch.contiguous_format).T
    (actual,), (expected,) = (torch.autograd.grad(w, logits, grad) for w in (kept, weights))
    torch.testing.assert_close(actual[:n_kept], expected[:n_kept])
    return result, actual


OPTIONS = {
    "default": lambda device: {},
    "logits": lambda device: {"apply_softmax": False},
    "y_indx": lambda device: {"y_indx": torch.rand(33, 40, device=device).argsort(1)[:, :4].int()},
    "y_indx_int16": lambda device: {"y_indx": torch.rand(33, 40, device=device).argsort(1)[:, :4].short()},
    "n_rows_int": lambda device: {"n_rows": 20},
    "n_rows_tensor": lambda device: {"n_rows": torch.tensor([20], dtype=torch.int32, device=device)},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_options_in_eager_mode(option):
    check_against_definition(compat.topk, torch.randn(33, 40), 4, **OPTIONS[option]("cpu"))


@pytest.mark.parametrize("option", OPTIONS)
def test_options_compiled(option):
    compiled = torch.compile(compat.topk, fullgraph=True, backend="aot_eager")
    check_against_definition(compiled, torch.randn(33, 40), 4, **OPTIONS[option]("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("option", [pytest.param("default", marks=pytest.mark.sanitize), *list(OPTIONS)[1:]])
def test_upstream_and_compiled_meet_the_same_definition(option, upstream):
    for function in (compat.topk, torch.compile(compat.topk, fullgraph=True)):
        check_against_definition(function, torch.randn(33, 40, device="cuda"), 4, **OPTIONS[option]("cuda"))


@needs_best_first
@pytest.mark.gpu
def test_ties_in_bfloat16_and_the_bit_matrix_are_upstreams(upstream):
    logits = torch.randint(1, 9, (70, 40), device="cuda").bfloat16()
    expected, actual = upstream.topk.topk(logits, 4), torch.compile(compat.topk, fullgraph=True)(logits, 4)
    assert (actual.indx.tolist(), order_of(actual)) == (expected.indx.tolist(), order_of(expected))
    torch.testing.assert_close(actual.vals, expected.vals)
    assert actual.mask.data.view(torch.int32).tolist() == expected.mask.data.view(torch.int32).tolist()


@pytest.mark.parametrize("k", [1, 3, 6, 33, 64])
def test_any_k(k, device):
    check_against_definition(compat.topk, torch.randn(33, 64, device=device), k)


def test_kernels_serve_a_compiled_call(kernels):
    check_against_definition(kernels.compile(compat.topk), torch.randn(9, 8, device=kernels.device), 3)


def test_rows_past_n_rows_are_defined():
    logits = torch.cat([torch.randn(3, 8), torch.full((2, 8), torch.nan)])
    result, grad = check_against_definition(compat.topk, logits, 2, n_rows=3)
    assert (result.indx[3:].tolist(), result.vals[3:].tolist()) == ([[-1, -1]] * 2, [[0, 0]] * 2)
    assert grad[3:].tolist() == [[0] * 8] * 2


def test_a_given_id_out_of_range_drops_its_slot():
    result = compat.topk(torch.randn(2, 4), 2, y_indx=torch.tensor([[1, -1], [4, 0]], dtype=torch.int16))
    assert (result.vals.tolist(), order_of(result)["col_sorted_indx"]) == ([[1, 0], [0, 1]], [3, 0, -1, -1])


def test_no_tokens(device):
    result = compat.topk(torch.empty(0, 4, device=device), 2)
    assert (result.vals.shape, result.mask_metadata.col_sum.tolist()) == ((0, 2), [0] * 4)


def test_float8_logits():
    result = compat.topk(torch.tensor([[1.0, 4, 4, 2]]).to(torch.float8_e4m3fn), 2)
    assert (result.vals.dtype, result.vals.tolist(), result.indx.tolist()) == (
        torch.float8_e4m3fn,
        [[0.5] * 2],
        [[1, 2]],
    )


def test_upstreams_wrapper_gives_the_row_count(upstream):
    logits = torch.randn(6, 8)
    wrapped = upstream.tensor.wrap_torch_tensor(logits)
    wrapped.shape = [torch.tensor(4), 8]
    result = torch.compile(compat.topk, fullgraph=True, backend="aot_eager")(wrapped, 2)
    assert order_of(result) == order_of(compat.topk(logits, 2, n_rows=4))
    with pytest.raises(ValueError, match="n_rows: expected None"):
        compat.topk(wrapped, 2, n_rows=2)


def test_bit_matrix(upstream):
    result = compat.topk(torch.randn(5, 40), 33, n_rows=4)
    words = result.mask.data.tolist()
    assert (result.mask.shape, result.mask.dtype.bitwidth) == ([5, 64 if found.generation == "routing" else 40], 1)
    assert result.mask.data.stride() == (1, 32)
    assert [low + (high << 32) for low, high in words] == [
        sum(1 << i for i in r if i >= 0) for r in result.indx.tolist()
    ]


def test_an_expert_given_twice_has_one_bit(upstream):
    result = compat.topk(torch.randn(1, 8), 3, y_indx=torch.tensor([[2, 0, 2]]))
    assert result.mask.data.tolist() == [[0b101]]


@needs_best_first
@pytest.mark.parametrize(
    ("arguments", "by_upstream"),
    [
        ({"x": torch.ones(3, 64), "k": 4}, True),
        ({"x": torch.ones(3, 64), "k": 4, "all_gather": True, "symm_mem_pool": "pool"}, True),
        ({"x": torch.ones(3, 64), "k": 1, "y_indx": torch.ones(3, 1, dtype=torch.int32)}, False),
        ({"x": torch.ones(3, 64), "k": 1, "y_indx": torch.ones(3, 1, dtype=torch.int16)}, False),
        ({"x": torch.ones(3, 64), "k": 4, "apply_softmax": False, "n_rows": 2}, True),
        ({"x": torch.ones(3, 64), "k": 6}, False),
        ({"x": torch.ones(3, 64), "k": 64}, False),
        ({"x": torch.ones(64, 3).T, "k": 4}, False),
        ({"x": torch.ones(3, 64, requires_grad=True), "k": 4, "n_rows": 2}, False),
    ],
)
def test_eager_calls_go_to_upstream_where_it_can_serve(arguments, by_upstream, upstream, monkeypatch):
    theirs, calls = compat.topk(torch.randn(3, 64), 4), []

    def their_topk(x, k, **options):
        calls.append({"x": x, "k": k, **options})
        return theirs

    monkeypatch.setattr(installation, "is_on_current_gpu", lambda tensor: True)
    monkeypatch.setitem(found.functions, "topk", their_topk)
    result = compat.topk(**arguments)
    assert calls == ([{"apply_softmax": True, "y_indx": None, "n_rows": None} | arguments] if by_upstream else [])
    if by_upstream:
        assert (result.vals is theirs.vals, result.indx is theirs.indx) == (True, True)
        assert order_of(result) == order_of(theirs)


def test_upstreams_backward_pass_gets_a_dense_gradient():
    logits, strides = torch.randn(3, 2, requires_grad=True), []
    theirs = dataclasses.replace(compat.topk(logits, 2), vals=logits + 1)
    theirs.vals.grad_fn.register_prehook(lambda grads: strides.append(grads[0].stride()))
    compat.routing._converted(theirs).vals.sum().backward()
    assert strides == [(2, 1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 9}, "k: expected a value from 1 to 8"),
        ({"x": torch.zeros(1, 16385)}, "x.shape.1., the expert count: expected a value from 1 to 16384"),
        ({"dim": 0}, "dim: expected 1"),
        ({"y_indx": torch.zeros(3, 3, dtype=torch.int16)}, "y_indx: expected size 2"),
        ({"n_rows": 4}, "n_rows: expected a value from 0 to 3"),
        ({"n_rows": torch.ones(2, dtype=torch.int32)}, "n_rows: expected one integer"),
        ({"x": [[1.0]]}, "x: expected a torch.Tensor"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compat.topk(**{"x": torch.randn(3, 8), "k": 2} | options)


@needs_best_first
def test_all_gather_is_refused_under_compile():
    with pytest.raises(NotImplementedError, match=r"all_gather: .* being traced"):
        torch.compile(compat.topk, backend="eager")(torch.randn(3, 8), 2, all_gather=True)


def test_the_result_can_leave_a_saved_program():
    class Router(torch.nn.Module):
        def forward(self, logits):
            return compat.topk(logits, 2)

    file, logits = io.BytesIO(), torch.randn(9, 8)
    program = torch.export.export(Router(), (torch.randn(5, 8),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(program, file)
    file.seek(0)
    result = torch.export.load(file).module()(logits)
    torch.testing.assert_close(dataclasses.asdict(result), dataclasses.asdict(compat.topk(logits, 2)))
