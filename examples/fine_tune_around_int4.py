"""Quantise a layer's experts to int4, and win back some accuracy by training its biases."""

import copy

import torch
from torch.nn.functional import mse_loss

from safe_ragged import MoE

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

original = MoE(hidden=64, inner=64, n_experts=4, k=2, bias=True, device=device)
layer = copy.deepcopy(original).quantize("int4")
sizes = [sum(tensor.nbytes for tensor in module.state_dict().values()) for module in (original, layer)]
print(f"The layer shrank from {sizes[0]:,} to {sizes[1]:,} bytes.")

x = 1 + torch.randn(256, 64, device=device) / 2  # as real activations, these have a mean
target = original(x).detach()
optimizer = torch.optim.Adam([layer.b_up, layer.b_down], lr=0.002)

errors = []
for _ in range(30):
    error = mse_loss(layer(x), target) / target.square().mean()
    optimizer.zero_grad()
    error.backward()
    optimizer.step()
    errors.append(error.item())

print(f"The relative squared error fell from {errors[0]:.4f} to {errors[-1]:.4f}.")
assert errors[-1] < 0.7 * errors[0]
