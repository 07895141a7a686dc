"""Switch a transformers model's experts to safe_ragged. The model is small and random, so nothing is downloaded."""

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from safe_ragged.transformers import register

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
register()

config = Qwen3MoeConfig(vocab_size=100, hidden_size=256, moe_intermediate_size=32, num_experts=16, num_hidden_layers=1)
model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(device)
tokens = torch.randint(100, (2, 12), device=device)
expected = model(tokens).logits

model.set_experts_implementation("safe_ragged")
torch.testing.assert_close(model(tokens).logits, expected)
print("The logits equal those of transformers' own experts.")
