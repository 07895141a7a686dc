"""Train `MoE` as one compiled graph, with a loss that keeps the experts' load even."""

import torch
from torch.nn.functional import mse_loss, one_hot

from safe_ragged import MoE

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

layer = MoE(hidden=32, inner=64, n_experts=8, k=2, device=device)
# Inductor, the default, needs a C++ compiler on the CPU.
compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
x = torch.randn(256, 32, device=device)

errors = []
for _ in range(30):
    out, logits = compiled(x, return_router_logits=True)
    error = mse_loss(out, x.sin())
    load = one_hot(logits.topk(layer.k).indices, layer.n_experts).float().mean((0, 1))
    balance = layer.n_experts * (load * logits.softmax(1).mean(0)).sum()
    optimizer.zero_grad()
    (error + 0.01 * balance).backward()
    optimizer.step()
    errors.append(error.item())

print(f"The error fell from {errors[0]:.3f} to {errors[-1]:.3f}.")
assert errors[-1] < errors[0] / 4
