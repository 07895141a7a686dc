"""After `warm_up`, no token count compiles anything."""

import contextlib
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

from safe_ragged import MoE, warm_up  # noqa: E402
from safe_ragged._ops import backend  # noqa: E402
from safe_ragged.kernels.runtime import device  # noqa: E402
from tests.support.interpreter import pretend_gpu  # noqa: E402

# Where a threshold can lie: at each small count, and beside each multiple of 16.
COUNTS = [*range(1, 70), *(count + step for count in range(80, 800, 16) for step in (0, 1)), 800]


@contextlib.contextmanager
def variants_on_hopper():
    """Yield the variants that Triton is asked for, by its own keys. None is compiled or run."""
    variants, run, empty = {}, triton.JITFunction.run, torch.empty_strided

    def note(kernel, key, *others):
        return variants.setdefault((kernel, key), object())

    with (
        pretend_gpu(),
        mock.patch.object(triton.JITFunction, "_do_compile", note),
        mock.patch.object(triton.JITFunction, "run", lambda *args, **kwargs: run(*args, **kwargs | {"warmup": True})),
        mock.patch.object(backend, "_forced", "triton"),
        mock.patch.object(torch, "empty_strided", lambda *args, **options: empty(*args, **options).zero_()),
        mock.patch.object(device, "_describe", lambda where: device.Hardware("sm90", 132, True)),
    ):
        yield variants


def run_layer(layer, n_tokens, backward):
    x = layer.router.weight.new_zeros(n_tokens, layer.hidden, requires_grad=n_tokens % 3 > 0)
    with torch.set_grad_enabled(backward):
        out = layer(x)
    if backward:
        (out if n_tokens % 2 else 2 * out).sum().backward()


LAYERS = {
    "dense": lambda: MoE(128, 128, 8, 2, bias=True, dtype=torch.bfloat16),
    "many_experts": lambda: MoE(32, 16, 128, 6, n_groups=4, k_groups=2, dtype=torch.float16),
    "invariant": lambda: MoE(64, 32, 5, 3, shared_inner=16, batch_invariant=True, dtype=torch.bfloat16),
    "unfused": lambda: MoE(32, 16, 4, 2, activation=torch.relu, gated=False),
    "mxfp4": lambda: MoE(128, 128, 8, 2, shared_inner=16, dtype=torch.bfloat16).quantize("mxfp4"),
}


@pytest.mark.parametrize("bias", [False, True])
def test_a_quantised_layer_with_a_float32_router(bias):
    layer = MoE(32, 32, 4, 2, bias=bias, dtype=torch.bfloat16).quantize("mxfp4")
    layer.router.float()
    with variants_on_hopper() as variants, torch.no_grad():
        warm_up(layer, 2)
        warmed = set(variants)
        layer(torch.zeros(2, 32, dtype=torch.bfloat16))
    assert warmed and set(variants) == warmed


@pytest.mark.parametrize("name", LAYERS)
def test_no_count_needs_another_variant(name):
    layer = LAYERS[name]()
    with variants_on_hopper() as variants:
        for backward in (False, True):
            before = len(variants)
            with torch.inference_mode():
                warm_up(torch.nn.Sequential(layer), max(COUNTS), backward=backward)
            assert before < (n_warmed := len(variants)) and all(p.grad is None for p in layer.parameters())
            for n_tokens in COUNTS:
                run_layer(layer, n_tokens, backward)
            assert len(variants) == n_warmed


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "lora", "fp8", "int4"])
def test_no_count_needs_another_variant_in_transformers(kind, tmp_path):
    pytest.importorskip("peft", minversion="0.22")
    from safe_ragged.peft import patch
    from safe_ragged.transformers import register
    from tests.support import adapters, checkpoints, models

    register()
    if kind in ("fp8", "int4"):
        model = checkpoints.load(checkpoints.fp8(tmp_path) if kind == "fp8" else checkpoints.int4(tmp_path)[0], "cpu")
    elif kind == "lora":
        model = patch(adapters.adapted("gpt_oss", adapters.MATRICES))
        model.train().gradient_checkpointing_enable({"use_reentrant": True})
    else:
        model = models.small_model(kind).bfloat16()
        model.set_experts_implementation("safe_ragged")
    with variants_on_hopper() as variants:
        warm_up(torch.nn.Sequential(model), 400, backward=True)
        assert model.training == (kind not in ("fp8", "int4"))
        n_warmed = len(variants)
        for batch, length in ((1, 1), (2, 1), (1, 7), (3, 11), (1, 64), (5, 20), (4, 100)):
            models.output_and_gradients(model, models.token_ids(batch, length))
            with torch.no_grad():
                model(models.token_ids(batch, length))
    assert len(variants) == n_warmed > 0


@pytest.mark.gpu
def test_nothing_is_compiled_afterwards_and_the_results_are_right(monkeypatch):
    layer, compiled = MoE(80, 48, 16, 3, device="cuda", dtype=torch.bfloat16), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details))
    warm_up(layer, 300, backward=True)
    n_warmed = len(compiled)
    for n_tokens in range(1, 301):
        for backward in (False, True):
            run_layer(layer, n_tokens, backward)
    assert len(compiled) == n_warmed > 0
    x = torch.randn(100, 80, device="cuda", dtype=torch.bfloat16)
    got = layer(x)
    monkeypatch.setattr(backend, "_forced", "torch")
    assert (got - layer(x)).norm() < 0.02 * got.norm()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="max_tokens"):
        warm_up(MoE(8, 8, 2, 2), 0)
    with pytest.raises(ValueError, match=r"model: expected a module that holds a MoE.* got a Linear"):
        warm_up(torch.nn.Linear(1, 1), 8)
    sharded = MoE(8, 8, 2, 2)
    sharded.w_up.placements = ()  # what tells a DTensor
    with pytest.raises(ValueError, match="before you shard"):
        warm_up(sharded, 8)
    with pytest.raises(TypeError, match="model: expected"):
        warm_up(print, 8)
