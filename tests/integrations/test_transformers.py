"""Single experts modules of transformers: every class that it ships, and what its interface lets a class declare."""

import copy
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from transformers.activations import ACT2FN, SiLUActivation
from transformers.integrations.moe import use_experts_implementation
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from safe_ragged import transformers as integration
from safe_ragged.transformers import clamps
from tests.support.models import OperatorLog, assert_same, loss_of, randomize

N_EXPERTS, HIDDEN, INNER = 4, 16, 24
CLAMPED = ("DeepseekV4", "Glm5Next", "GptOss", "HYV4", "MiniMaxM3", "OpenAIPrivacyFilter")

integration.register()


class AnyConfig:
    """Small values under the names that the experts classes read from their configurations."""

    _experts_implementation = "eager"
    swiglu_limits = (2.0,)
    moe_latent_size = None
    limit_after_act = True

    def __init__(self, activation="silu"):
        self.activation = activation

    def __getattr__(self, name):
        patterns = {
            "zero_expert_num": 0,
            "experts$": N_EXPERTS,
            "intermediate|ffn": INNER,
            "hidden_size": HIDDEN,
            "_act": self.__dict__.get("activation"),
            "limit|cap": 2.0,
            "alpha": 1.3,
            "eps": 1e-6,
        }
        for pattern, value in patterns.items():
            if re.search(pattern, name):
                return value
        raise AttributeError(name)


def shipped_classes():
    for path in sorted((Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")):
        for name in re.findall(r"^@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", path.read_text("utf-8"), re.M):
            yield pytest.param(f"transformers.models.{path.parent.name}.{path.stem}", name, id=name)


def inputs(n_tokens=11, device="cpu"):
    weights, ids = torch.rand(n_tokens, N_EXPERTS, device=device).topk(2)
    return torch.randn(n_tokens, HIDDEN, device=device), ids, weights


def run(experts, implementation, x, ids, weights, forward=None):
    """The output, and the gradients of the inputs and parameters."""
    experts.config._experts_implementation = implementation
    leaves = {"x": x.clone().requires_grad_(), "weights": weights.clone().requires_grad_()}
    out = (experts if forward is None else forward)(leaves["x"], ids, leaves["weights"])
    leaves |= dict(experts.named_parameters())
    gradients = torch.autograd.grad(loss_of(out), list(leaves.values()))
    return {"output": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def compare(experts, compiled=False):
    """Require the results of the module's own forward, and return whether they took the fused path."""
    arguments = inputs()
    expected = run(randomize(experts), "eager", *arguments)
    with OperatorLog() as log:
        assert_same(run(experts, "safe_ragged", *arguments), expected)
    assert log.calls
    if compiled:
        forward = torch.compile(experts, fullgraph=True, backend="aot_eager")
        assert_same(run(experts, "safe_ragged", *arguments, forward), expected)
    return "experts" in log.calls


def test_the_search_finds_the_shipped_classes():
    assert len(list(shipped_classes())) > 50


@pytest.mark.parametrize(("module", "name"), list(shipped_classes()))
def test_every_shipped_class(module, name):
    experts_class = getattr(importlib.import_module(module), name)
    if name == "ErgoExpertProjections":  # in transformers 5.25, a base class whose forward takes only k = 1
        (experts_class,) = experts_class.__subclasses__()
    takes_layer = "layer_idx" in inspect.signature(experts_class).parameters
    is_fused = compare(experts_class(AnyConfig(), 0) if takes_layer else experts_class(AnyConfig()))
    assert is_fused or not name.startswith(CLAMPED)


@pytest.mark.parametrize("name", sorted(set(ACT2FN) - {"xielu"}))  # xielu's parameters are bfloat16
def test_every_activation_is_fused_only_if_it_is_the_same_function(name):
    same = ("silu", "swish", "gelu", "gelu_python", "gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh")
    assert compare(MixtralExperts(AnyConfig(name))) == (name in same)


@pytest.mark.parametrize(("name", "fused"), [("gelu", "geglu"), ("gelu_new", "geglu_tanh")])
def test_the_two_gelus_are_told_apart(name, fused):
    """They differ by less than the other tests' tolerance."""
    with OperatorLog() as log:
        run(randomize(MixtralExperts(AnyConfig(name))), "safe_ragged", *inputs())
    assert log.calls["experts"][0][8] == fused


class ShiftedSiLU(SiLUActivation):
    def forward(self, x):
        return super().forward(x) + 1


CHANGES = {
    "subclass": lambda experts: setattr(experts, "act_fn", ShiftedSiLU()),
    "hook": lambda experts: experts.act_fn.register_forward_hook(lambda module, args, out: out + 1),
    "pre_hook": lambda experts: experts.act_fn.register_forward_pre_hook(lambda module, args: args[0] + 1),
    "forward": lambda experts: setattr(experts.act_fn, "forward", torch.tanh),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_activation_is_called(change):
    experts = MixtralExperts(AnyConfig())
    CHANGES[change](experts)
    assert not compare(experts, compiled=True)


def test_a_hub_kernel_in_place_of_the_activation_keeps_the_fused_path():
    """That is what `from_pretrained` does to every SiLU on a GPU, in the releases that depend on `kernels`."""
    hub = pytest.importorskip("kernels", minversion="0.19")

    class Silu(nn.Module):
        def forward(self, x):
            return x * x.sigmoid()

    class Repository:
        def load(self):
            return Silu

    experts = MixtralExperts(AnyConfig())
    with hub.use_kernel_mapping({"SiLU": {"cpu": Repository()}}, inherit_mapping=False):
        hub.kernelize(experts, mode=hub.Mode.TRAINING, device="cpu")
    assert experts.act_fn.forward.__func__ is Silu.forward
    assert compare(experts, compiled=True)


def other_gate(self, pre):
    return pre[:, ::2].tanh() * pre[:, 1::2]


@pytest.mark.parametrize("where", ["instance", "class"])
def test_a_replaced_gate_of_gpt_oss_is_called(where, monkeypatch):
    experts = GptOssExperts(AnyConfig())
    if where == "instance":
        experts._apply_gate = lambda pre: other_gate(experts, pre)
    else:
        monkeypatch.setattr(GptOssExperts, "_apply_gate", other_gate)
    assert not compare(experts, compiled=True)


def test_a_gate_that_differs_at_its_import_is_not_taken_for_the_fused_one():
    own, clamp = DeepseekV4Experts._apply_gate, clamps.Clamp("limit", calls_act_fn=True)
    assert clamps.computes(own, clamp)
    others = [
        other_gate,
        lambda self, pre: pre,
        lambda self, pre: own(self, pre) * getattr(self, "gain", 1),
        lambda self, pre: own(self, pre.flip(1)),
        lambda self, pre: own(self, pre).clamp(max=50),
        lambda self, pre: own(SimpleNamespace(act_fn=self.act_fn, limit=4.0), pre),
        lambda self, pre: self.act_fn(pre[:, :38]).clamp(max=self.limit) * pre[:, 38:].clamp(-self.limit, self.limit),
    ]
    assert [clamps.computes(gate, clamp) for gate in others] == [False] * len(others)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_activation_inside_a_clamp_is_called(change):
    experts = DeepseekV4Experts(AnyConfig())
    CHANGES[change](experts)
    assert not compare(experts)


@pytest.mark.parametrize(("limit", "is_fused"), [(3, True), (0.0, False), (nn.Parameter(torch.tensor(1.0)), False)])
def test_a_clamp_is_fused_only_at_a_limit_that_is_a_positive_number(limit, is_fused):
    experts = DeepseekV4Experts(AnyConfig())
    experts.limit = limit
    assert compare(experts, compiled=is_fused) == is_fused


def test_gpt_oss_is_fused_with_its_own_constants():
    experts = GptOssExperts(AnyConfig())
    experts.alpha, experts.limit = 0.9, 1.5
    assert compare(experts, compiled=True)


def declared(norm=None, **flags):
    """A user's experts module with these flags, and a forward that works slot by slot."""
    gated, transposed, biased = flags.get("has_gate", True), flags.get("is_transposed"), flags.get("has_bias")
    up = "gate_up_proj" if gated else "up_proj"

    @use_experts_implementation(**flags)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = N_EXPERTS, nn.SiLU()
            for name, n_in, n_out in ((up, HIDDEN, INNER * (1 + gated)), ("down_proj", INNER, HIDDEN)):
                shape = (n_in, n_out) if transposed else (n_out, n_in)
                setattr(self, name, nn.Parameter(torch.empty(N_EXPERTS, *shape)))
                if biased:
                    setattr(self, name + "_bias", nn.Parameter(torch.empty(N_EXPERTS, n_out)))

        def project(self, name, rows, ids):
            rows = torch.einsum("tki,tkio->tko" if transposed else "tki,tkoi->tko", rows, getattr(self, name)[ids])
            return rows + getattr(self, name + "_bias")[ids] if biased else rows

        def forward(self, x, ids, weights):
            kept, ids = ids < N_EXPERTS, ids.clamp(max=N_EXPERTS - 1)
            rows = self.project(up, x[:, None].expand(-1, ids.shape[1], -1), ids)
            if not gated:
                rows = self.act_fn(rows)
            elif self.is_concatenated:
                rows = self.act_fn(rows[..., :INNER]) * rows[..., INNER:]
            else:
                rows = self.act_fn(rows[..., 0::2]) * rows[..., 1::2]
            rows = self.project("down_proj", rows, ids)
            if norm is not None:
                rows = self.post_expert_norm(rows) * (self.scales[ids] if norm == "by_expert" else 1)
            return (rows * (weights * kept)[..., None]).sum(1)

    experts = Experts(AnyConfig())
    if norm is not None:  # set here, because the decorator of transformers 5.17 does not take it
        experts.has_post_expert_norm, experts.post_expert_norm = True, nn.RMSNorm(HIDDEN)
    if norm == "by_expert":
        experts.scales = nn.Parameter(torch.empty(N_EXPERTS, HIDDEN))
        Experts._apply_post_expert_norm = lambda self, rows, ids: self.post_expert_norm(rows) * self.scales[ids]
    return experts


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("layout", [{}, {"is_concatenated": False}, {"has_gate": False}], ids=str)
def test_every_combination_of_flags(layout, is_transposed, has_bias):
    assert compare(declared(is_transposed=is_transposed, has_bias=has_bias, **layout)) == (not layout)


@pytest.mark.parametrize(
    "options", [{}, {"is_concatenated": False}, {"norm": "shared"}, {"norm": "by_expert"}], ids=str
)
def test_ids_past_the_end_drop_their_slots(options, target):
    experts = randomize(declared(has_bias=True, **options)).to(target.device)
    x, ids, weights = inputs(device=target.device)
    ids[0], ids[1::2, 0] = N_EXPERTS, N_EXPERTS
    expected = run(experts, "eager", x, ids, weights)
    got = run(experts, "safe_ragged", x, ids, weights, torch.compile(experts, fullgraph=True, backend="aot_eager"))
    assert_same(got, expected)
    assert not got["weights"][ids == N_EXPERTS].any()


@pytest.mark.parametrize("norm", [None, "by_expert"])
@pytest.mark.parametrize("n_tokens", [0, 3])
def test_a_rank_without_a_slot_gets_zeros(n_tokens, norm, device):
    x, ids, weights = inputs(n_tokens, device)
    got = run(randomize(declared(norm)).to(device), "safe_ragged", x, torch.full_like(ids, N_EXPERTS), weights)
    assert got["output"].shape == x.shape
    assert not any(tensor.any() for tensor in got.values())


@pytest.mark.parametrize("experts_class", [MixtralExperts, GptOssExperts])
@pytest.mark.parametrize("mode", ["bfloat16", "float32_input", "autocast"])
def test_low_precision_is_as_exact_as_the_eager_experts(mode, experts_class, device):
    experts = randomize(experts_class(AnyConfig())).to(device, torch.bfloat16)
    x, ids, weights = inputs(200, device)
    x = x.bfloat16()
    exact = run(copy.deepcopy(experts).double(), "eager", x.double(), ids, weights.double())
    eager = run(experts, "eager", x, ids, weights)
    x = x if mode == "bfloat16" else x.float()
    if mode == "autocast":
        experts.float()
    forward = torch.autocast(device, torch.bfloat16, enabled=mode == "autocast")(experts.forward)
    got = run(experts, "safe_ragged", x, ids, weights, forward)
    assert got["output"].dtype == x.dtype
    for name in exact:
        assert (got[name] - exact[name]).norm() <= 2 * (eager[name] - exact[name]).norm(), name


def test_weights_behind_a_parametrization():
    """That is how PEFT puts adapters on experts."""
    experts = MixtralExperts(AnyConfig())
    nn.utils.parametrize.register_parametrization(experts, "down_proj", nn.Linear(INNER, INNER))
    assert compare(experts)


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
@pytest.mark.parametrize(
    ("convert", "got"),
    [
        (lambda w: w.to(torch.uint8), "torch.uint8"),
        (lambda w: w.to(torch.float8_e4m3fn), "torch.float8_e4m3fn"),
        (lambda w: TwoTensor(w, w), "a TwoTensor"),
    ],
)
def test_quantised_weights_are_refused(convert, got, name):
    experts = randomize(MixtralExperts(AnyConfig()))
    setattr(experts, name, nn.Parameter(convert(getattr(experts, name).detach()), requires_grad=False))
    with pytest.raises(TypeError, match=rf"MixtralExperts\.{name}: .* got {got}\. .*dequantised"):
        run(experts, "safe_ragged", *inputs())


@pytest.mark.parametrize("stand_in", ["None", "types.SimpleNamespace(__version__='5.9.0')"])
def test_a_missing_or_old_transformers_is_named(stand_in):
    code = f"import sys, types, safe_ragged; sys.modules['transformers'] = {stand_in}; import safe_ragged.transformers"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert "ImportError: safe_ragged.transformers needs transformers 5.17 or later" in result.stderr
