"""Single layers from vLLM's own factory, inside a running engine: activations, modes, and each refusal."""

import dataclasses
import itertools
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import gelu, silu

pytest.importorskip("transformers", minversion="5.17")

from tests.support import published as p
from tests.support.vllm_checkpoints import BLOCKS, dense
from tests.support.vllm_engine import ON_GPU, engine, our_log

pytestmark = pytest.mark.vllm

DEVICE, HIDDEN, N_EXPERTS = "cuda" if ON_GPU else "cpu", 128, 8
_names = (f"model.layers.{index}.experts" for index in itertools.count(1))


@pytest.fixture(scope="module")
def running(plugins, tmp_path_factory):
    dense(path := tmp_path_factory.mktemp("model"))
    with engine(path) as llm:
        yield llm.llm_engine.vllm_config


@pytest.fixture
def config(running):
    from vllm import envs
    from vllm.config import set_current_vllm_config

    envs.disable_envs_cache()
    with set_current_vllm_config(running), torch.device(DEVICE), torch.no_grad():
        yield running


def make(**options):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    usual = {"top_k": 2, "intermediate_size": 128, "params_dtype": torch.bfloat16, "prefix": next(_names)}
    return FusedMoEFactory(N_EXPERTS, hidden_size=HIDDEN, **usual | options)


def loaded(**options):
    runner = make(**options)
    layer = runner.routed_experts
    for name, parameter in layer.named_parameters():
        parameter.normal_(0, 0.3 if "w13" in name else 0.1)
    layer.quant_method.process_weights_after_loading(layer)
    with our_log() as log:
        runner.process_weights_after_loading()
    assert log == ["safe_ragged runs 1 of 1 MoE layers"]
    return runner


def run(config, runner, x, logits):
    from vllm.forward_context import set_forward_context

    with set_forward_context(None, config):
        return runner._forward_impl(x, logits, None)


def inputs(n_tokens):
    return torch.randn(n_tokens, HIDDEN, dtype=torch.bfloat16), torch.randn(n_tokens, N_EXPERTS)


def clamped(gate, linear, limit, alpha=1.0, offset=0.0):
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (linear.clamp(-limit, limit) + offset)


ACTIVATIONS = {
    "silu": ({}, lambda gate, linear: silu(gate) * linear),
    "gelu": ({}, lambda gate, linear: gelu(gate) * linear),
    "gelu_tanh": ({}, lambda gate, linear: gelu(gate, approximate="tanh") * linear),
    "silu, clamped": ({"swiglu_limit": 2.0}, lambda *halves: clamped(*halves, 2.0)),
    "swigluoai_uninterleave": (
        {"swiglu_limit": 3.0, "swiglu_alpha": 1.702, "swiglu_beta": 1.0},
        lambda *halves: clamped(*halves, 3.0, 1.702, 1.0),
    ),
    "silu, weighted first": (
        {"top_k": 1, "apply_router_weight_on_input": True},
        lambda gate, linear: silu(gate) * linear,
    ),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_with_biases(config, name):
    options, gate = ACTIVATIONS[name]
    runner = loaded(activation=name.partition(",")[0], has_bias=True, renormalize=False, **options)
    layer, (x, logits) = runner.routed_experts, inputs(9)
    weights, ids = logits.softmax(1).topk(layer.top_k)
    before, after = (weights, 1) if layer.apply_router_weight_on_input else (1, weights[..., None])
    pre = torch.einsum("th,tkoh->tko", x.float() * before, layer.w13_weight[ids].float()) + layer.w13_bias[ids]
    rows = torch.einsum("tki,tkhi->tkh", gate(*pre.chunk(2, -1)), layer.w2_weight[ids].float()) + layer.w2_bias[ids]
    expected = (rows * after).sum(1)
    assert (run(config, runner, x, logits) - expected).norm() < 0.01 * expected.norm()


def test_batch_invariance(config, monkeypatch):
    from safe_ragged.vllm import method

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    asked, moe_experts = [], method.moe_experts
    monkeypatch.setattr(
        method, "moe_experts", lambda *a, **k: (asked.append(k["batch_invariant"]), moe_experts(*a, **k))[1]
    )
    runner, (x, logits) = loaded(), inputs(40)
    alone = torch.cat([run(config, runner, x[i : i + 1], logits[i : i + 1]) for i in range(40)])
    assert torch.equal(run(config, runner, x, logits), alone) and asked and all(asked)


@pytest.mark.parametrize(("score", "renormalize"), list(itertools.product(["softmax", "sigmoid"], [True, False])))
def test_one_token_takes_our_topk(config, score, renormalize, monkeypatch):
    """A CPU has a router of its own, so this one is the GPU's."""
    from vllm.model_executor.layers.fused_moe.router import fused_topk_router

    router = loaded(router=fused_topk_router.FusedTopKRouter(2, N_EXPERTS, score, renormalize)).router
    monkeypatch.setattr(fused_topk_router, "fused_topk", lambda **_: 1 / 0)
    x, logits = inputs(2)[0], torch.randperm(N_EXPERTS).bfloat16().div(4).expand(2, -1)
    weights, ids = router.select_experts(x[:1], logits[:1], torch.int32)
    best = (logits[:1].float().softmax(1) if score == "softmax" else logits[:1].float().sigmoid()).topk(2)
    assert torch.equal(ids, best.indices.int())
    torch.testing.assert_close(weights, best.values / (best.values.sum() if renormalize else 1))
    with pytest.raises(ZeroDivisionError):
        router.select_experts(x, logits, torch.int32)


def test_a_rank_without_tokens(config):
    runner = loaded()
    ids, weights = torch.zeros(0, 2, dtype=torch.int32), torch.zeros(0, 2)
    assert runner.routed_experts.forward_modular(inputs(0)[0], weights, ids).shape == (0, HIDDEN)


def test_the_padding_of_a_graph_reaches_no_other_row(config):
    """vLLM gives its slots the id -1, and its rows may hold anything."""
    layer, (x, logits) = loaded(has_bias=True).routed_experts, inputs(8)
    weights, ids = logits.softmax(1).topk(2)
    expected = layer.forward_modular(x[:5], weights[:5], ids[:5].int())
    x[5:], weights[5:], ids[5:] = torch.nan, torch.nan, -1
    got = layer.forward_modular(x, weights, ids.int())
    assert (got[:5] - expected).norm() < 0.01 * expected.norm() and not got[5:].any()


def test_a_layer_that_gets_no_weights_is_not_warmed_up(config):
    from safe_ragged.vllm.method import is_ready

    dropped, runner = make(), make()
    runner.routed_experts.quant_method.process_weights_after_loading(runner.routed_experts)
    runner.process_weights_after_loading()
    assert is_ready(runner.routed_experts.quant_method) and not is_ready(dropped.routed_experts.quant_method)


def with_moe(parallel=(), **fields):
    """Set what only a cluster, or a kernel that a CPU lacks, would let vLLM set itself."""

    def make_config(**given):
        from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

        given["moe_parallel_config"] = dataclasses.replace(given["moe_parallel_config"], **dict(parallel))
        return FusedMoEConfig(**given | fields)

    return {"moe_config_cls": make_config}


def refusal(**options):
    """The reason in the log. The layer has vLLM's own method, and the parameters that it made."""
    runner = make(**options)
    assert type(runner.routed_experts.quant_method).__module__.startswith("vllm.")
    assert list(runner.routed_experts.parameters())
    with our_log() as log:
        runner.process_weights_after_loading()
    (line,) = log
    return line.removeprefix("safe_ragged runs 0 of 1 MoE layers; vLLM runs 1, since ")


CLUSTER = {"use_ep": True, "dp_size": 2}
REFUSALS = {
    "LoRA is on": with_moe(is_lora_enabled=True),
    "EPLB is on": with_moe({"enable_eplb": True}),
    "the all-to-all is alltoall_batched": with_moe(CLUSTER | {"all2all_backend": "alltoall_batched"}),
    "the all-to-all is moonep": with_moe(CLUSTER | {"all2all_backend": "moonep"}),
    "--moe-backend is triton": with_moe(moe_backend="triton"),
    "this rank has no experts": with_moe(num_local_experts=0),
    "the activation is swiglustep": {"activation": "swiglustep"},
    "the activation is gelu, limit 7.0": {"activation": "gelu", "swiglu_limit": 7.0},
    "the activation is silu, alpha 2.0": {"swiglu_alpha": 2.0},
    "the activation is swigluoai, limit 5.0": {"activation": "swigluoai", "swiglu_limit": 5.0},
    "the model changes how its experts run": {"params_dtype": torch.float32},
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_layer_is_refused(config, reason):
    assert refusal(**REFUSALS[reason]) == reason


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("load_config.load_format", "sharded_state", "--load-format is sharded_state"),
        ("kernel_config.monokernel", True, "--monokernel is on"),
        ("offload_config.uva.cpu_offload_gb", 1, "weights are offloaded"),
        ("offload_config.prefetch.offload_group_size", 2, "weights are offloaded"),
        ("model_config.quantization_config", {}, "vLLM's own quantisation settings are in use"),
        ("model_config._architecture", "ErgoForCausalLM", "the model changes how its experts run"),
    ],
)
def test_a_setting_of_the_engine_is_refused(config, field, value, reason, monkeypatch):
    owner, _, name = field.rpartition(".")
    monkeypatch.setattr(attrgetter(owner)(config), name, value)
    assert refusal() == reason


def test_a_subclass_of_the_layer_is_refused(config):
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    assert refusal(routed_experts_cls=type("Own", (RoutedExperts,), {})) == "the model changes how its experts run"


def compressed(format, layout):
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig

    groups = {"group_0": {"targets": ["Linear"], **format.config}}
    return CompressedTensorsConfig.from_config({"config_groups": groups, "format": layout})


def test_a_scheme_is_refused(config, monkeypatch):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    int2 = compressed(p.packed_int(2, 32), "pack-quantized")
    assert refusal(quant_config=int2) == "the scheme of CompressedTensorsWNA16MoEMethod is not known"
    nvfp4 = compressed(p.nvfp4(), "nvfp4-pack-quantized")
    assert refusal(quant_config=nvfp4, has_bias=True) == "vLLM loads no biases beside this nvfp4"
    assert refusal(quant_config=nvfp4, intermediate_size=72) == "a width is no multiple of 16"
    fp8 = Fp8Config.from_config(BLOCKS.config)
    with pytest.raises(ValueError, match="not divisible"):  # we rely on this check of vLLM's
        make(quant_config=fp8, intermediate_size=80)
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_BATCH_INVARIANT", "1")
        assert "more than 524288 slots" in refusal(quant_config=nvfp4, **with_moe(max_num_tokens=2**18 + 1))
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    assert refusal(quant_config=fp8) == "VLLM_STRICT_QUANT_SCHEME is on"


@pytest.mark.parametrize("card", ["NVIDIA A100-SXM4-80GB", "NVIDIA H20", "NVIDIA B200", "AMD Instinct MI300X"])
def test_another_card_is_refused(config, card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _=None: card)
    assert refusal(**with_moe(device="cuda")) == f"we are not known to be as fast on {card}"


@pytest.mark.parametrize("card", ["NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA H800", "NVIDIA GH200 480GB"])
def test_hopper_is_served_in_16_bits_by_the_kernels(config, card, monkeypatch):
    from safe_ragged.vllm import hooks

    empty, backend = torch.empty, SimpleNamespace(NAME="triton")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _=None: card)
    monkeypatch.setattr(torch, "empty", lambda *sizes, **options: empty(*sizes, **options | {"device": DEVICE}))
    monkeypatch.setattr("safe_ragged.vllm.refusals.backend_for", lambda _: backend)
    assert make(**with_moe(device="cuda")).routed_experts.quant_method.experts_cls.__name__ == "SafeRaggedExperts"
    hooks._loading.runners.clear()
    in_float32 = with_moe(device="cuda", in_dtype=torch.float32) | {"params_dtype": torch.float32}
    assert refusal(**in_float32) == "we are not known to be as fast in torch.float32"
    backend.NAME = "torch"
    assert refusal(**with_moe(device="cuda")) == "our Triton kernels are off"


def test_a_cpu_with_kernels_of_vllm_is_refused(config, monkeypatch):
    monkeypatch.setattr(torch.ops._C, "cpu_fused_moe", None, raising=False)
    assert refusal(**with_moe(device="cpu")) == "vLLM has kernels for this CPU"


def test_an_attribute_that_is_gone_is_a_refusal(config, monkeypatch):
    monkeypatch.setattr("safe_ragged.vllm.refusals.envs", None)
    assert "lacks a name" in refusal(quant_config=compressed(p.nvfp4(), "nvfp4-pack-quantized"))
