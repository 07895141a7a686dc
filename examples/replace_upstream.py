"""Compile routing that was written for triton_kernels, by importing its functions from `safe_ragged.compat`."""

import torch

from safe_ragged.compat import make_ragged_tensor_metadata, topk

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


@torch.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
def count_rows(logits, k):
    chosen = topk(logits, k)
    return make_ragged_tensor_metadata(chosen.mask_metadata.col_sum, len(logits) * k)


logits = torch.randn(100, 8, device=device)
sizes = count_rows(logits, 2).slice_sizes.tolist()
print("rows of each expert:", sizes)
assert sizes == logits.topk(2).indices.flatten().bincount(minlength=8).tolist()
