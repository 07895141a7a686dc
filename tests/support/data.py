"""Real routing.

`granite_routing.npz` holds, for three layers, the 8 experts of 32 that ibm-granite/granite-3.1-1b-a400m-instruct
(Apache-2.0) chose in float32 for 8,192 tokens of Python's reference manual, read in windows of 512 tokens.
"""

from pathlib import Path

import numpy as np
import torch

LAYERS = ("layer_0", "layer_2", "layer_12")
N_EXPERTS = 32


def real_routing(layer):
    """Expert ids, uint8 `[8192, 8]`. In layer 2 one expert takes every token and another takes 51."""
    with np.load(Path(__file__).parents[1] / "data" / "granite_routing.npz") as archive:
        return torch.from_numpy(archive[layer])


def logits_for(expert_ids, n_experts, dtype):
    """Logits whose top k are `expert_ids`, in their order."""
    n_tokens, k = expert_ids.shape
    ranks = torch.arange(k, 0, -1, device=expert_ids.device).expand(n_tokens, k) / 4
    return (-torch.rand(n_tokens, n_experts, device=expert_ids.device)).scatter(1, expert_ids.long(), ranks).to(dtype)
