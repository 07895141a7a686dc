"""Put `moe_experts` behind your own router, on weights as a checkpoint stores them."""

import torch
from torch.nn.functional import linear, silu

from safe_ragged import moe_experts

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

x = torch.randn(10, 64, device=device)
gate_up_proj = torch.randn(8, 2 * 32, 64, device=device) / 8  # [experts, out, in]
down_proj = torch.randn(8, 64, 32, device=device) / 8
weights, expert_ids = torch.randn(10, 8, device=device).softmax(1).topk(2)

out = moe_experts(x, expert_ids, weights, gate_up_proj.mT, down_proj.mT)  # `.mT` copies nothing

expected = torch.zeros_like(x)
for expert in range(8):
    token, j = torch.where(expert_ids == expert)
    gate, up = linear(x[token], gate_up_proj[expert]).chunk(2, dim=1)
    expected[token] += weights[token, j, None] * linear(silu(gate) * up, down_proj[expert])
torch.testing.assert_close(out, expected)
print("The output equals that of a loop over the experts.")
