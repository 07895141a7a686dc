"""Follow tokens through slots, rows and slices, with the numbers of the picture in docs/routing.md."""

import torch

from safe_ragged import ragged_matmul, route

device = "cuda" if torch.cuda.is_available() else "cpu"

expert_ids = torch.tensor([[2, 0], [0, 1], [2, 0]], device=device)  # 3 tokens, with 2 of 3 experts each
routing = route(expert_ids, n_experts=3)
assert routing.scatter_indx.tolist() == [1, 2, 5, 3, 0, 4]  # each row's slot
assert routing.gather_indx.tolist() == [0, 1, 2, 1, 0, 2]  # each row's token
assert routing.row_indx.tolist() == [[4, 0], [1, 3], [5, 2]]  # each slot's row
assert routing.metadata.slice_offs.tolist() == [0, 3, 4, 6]  # where each slice starts

x = torch.tensor([[1.0], [2.0], [3.0]], device=device)
w = torch.tensor([[[1.0]], [[10.0]], [[100.0]]], device=device)  # one 1 x 1 matrix for each expert
rows = ragged_matmul(x, w, routing.metadata, gather_indx=routing.gather_indx)
out = rows[routing.row_indx].sum(1)
print("rows:", rows.flatten().tolist(), "tokens:", out.flatten().tolist())
assert out.flatten().tolist() == [101, 22, 303]
