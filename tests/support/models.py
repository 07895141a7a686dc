"""Small random models of transformers, and what the tests compare of them."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

_COMMON = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DEEPSEEK_ATTENTION = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}

# The model class and its settings. The first five are the common families; each other brings a flag.
FAMILIES = {
    "mixtral": ("MixtralForCausalLM", {"num_local_experts": 4, "intermediate_size": 24}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", {"num_experts": 8, "moe_intermediate_size": 24}),
    "gpt_oss": ("GptOssForCausalLM", {"num_local_experts": 4, "intermediate_size": 24, "head_dim": 16}),
    "granitemoe": ("GraniteMoeForCausalLM", {"num_local_experts": 4, "intermediate_size": 24}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "v_head_dim": 16}
        | {"moe_intermediate_size": 24, **_DEEPSEEK_ATTENTION},
    ),
    # No gate.
    "nemotron_h": (
        "NemotronHForCausalLM",
        {"layers_block_type": ["full_attention", "moe"], "num_hidden_layers": 2, "n_routed_experts": 4}
        | {"moe_intermediate_size": 24, "moe_shared_expert_intermediate_size": 24, "head_dim": 16},
    ),
    # Its own gate, with gpt-oss's constants but not its column order; transposed; biases.
    "openai_privacy_filter": (
        "OpenAIPrivacyFilterForTokenClassification",
        {"num_local_experts": 4, "intermediate_size": 24, "head_dim": 16},
    ),
    # A norm after the experts.
    "muse_spark": (
        "MuseSparkTextModel",
        {"num_local_experts": 4, "moe_intermediate_size": 24, "moe_hidden_size": 16, "intermediate_size": 24},
    ),
    # A norm after the experts with weights for each expert; no gate; transposed.
    "ergo": (
        "ErgoForCausalLM",
        {"num_experts": 4, "num_dense_blocks": 0, "moe_intermediate_size": 24, "shared_intermediate_size": 24},
    ),
}
# Their experts are like those of a family above, but not their checkpoints.
_OTHERS = {
    "deepseek_v32": ("DeepseekV32ForCausalLM", FAMILIES["deepseek_v3"][1]),
    "deepseek_v4": (
        "DeepseekV4ForCausalLM",
        {"n_routed_experts": 4, "head_dim": 32, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2}
        | {"num_key_value_heads": 1, "index_head_dim": 32, "mlp_layer_types": ["moe"], "partial_rotary_factor": 0.5},
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"head_dim": 32, "global_head_dim": 32, "hidden_size_per_layer_input": 0},
    ),
}


def randomize(module):
    """Give biases values too, and make the activations' inputs large enough to be clamped."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name.endswith("up_proj"):
                parameter.normal_(0, 0.7)
            else:
                parameter.normal_(1 if "norm" in name else 0, 0.1)
    return module


def small_model(family, **settings):
    """A float32 model on the CPU with eager experts, the same at every call."""
    class_name, own = (FAMILIES | _OTHERS)[family]
    if not hasattr(transformers, class_name):
        pytest.skip(f"transformers {transformers.__version__} has no {class_name}")
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**_COMMON | own | settings, experts_implementation="eager")
    torch.manual_seed(0)
    return randomize(model_class(config))


def token_ids(batch=2, length=9, seed=0):
    return torch.randint(3, _COMMON["vocab_size"], (batch, length), generator=torch.Generator().manual_seed(seed))


def loss_of(output):
    """A mean over the batch whose gradient differs from column to column."""
    return (output.sin() * torch.arange(output.shape[-1], device=output.device).cos()).mean()


def output_and_gradients(model, ids, forward=None):
    """The logits (or last hidden state) under "output", and each gradient under its parameter's name."""
    model.zero_grad()
    output = (model if forward is None else forward)(ids, use_cache=False)[0]
    loss_of(output).backward()
    return {"output": output.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(got, expected):
    """Compare two dicts of float32 tensors, each on the scale of its own largest value."""
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        tolerance = 1e-4 * tensor.abs().max().item()
        torch.testing.assert_close(got[name], tensor, rtol=0, atol=tolerance, msg=lambda text, n=name: f"{n}: {text}")


class OperatorLog(TorchDispatchMode):
    """Records the arguments of the library's operators, by name."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "safe_ragged":
            self.calls.setdefault(func.overloadpacket.__name__, []).append(args)
        return func(*args, **kwargs or {})
