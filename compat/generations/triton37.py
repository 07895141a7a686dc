"""Triton 3.7: `matmul` takes the place of `matmul_ogs`, and `topk` puts the best expert first."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ..installation import Arguments, Served, data_of
from ..results import columns_of, reduction
from .ragged import SERVED, RaggedRelease
from .release import with_shape


class Triton37(RaggedRelease):
    generation = "matmul"
    title = "with ragged metadata and `matmul` (Triton 3.7)"
    mark = "matmul", "a_ragged_metadata"
    served: ClassVar = SERVED | {
        "matmul": Served(
            "matmul",
            "a b bias a_ragged_metadata b_ragged_metadata gather_indx scatter_indx precision_config betas gammas "
            "out_alpha c fused_activation epilogue c_acc_in",
        )
    }
    matmul_name, matmul_input, matmul_output, output_scale = "matmul", "a", "c", "c_mx_scale"
    slots_by_id = False

    def matmul(self, **arguments: Any) -> Tensor:
        return self.multiply(arguments)

    def matmul_shape(self, arguments: Arguments) -> list[int]:
        a, b = arguments["a"], arguments["b"]
        index = arguments.get("scatter_indx", arguments.get("gather_indx"))
        rows = a.shape[-2] if index is None else index.shape[0]
        columns = columns_of(b) // reduction(arguments.get("fused_activation"))
        if "b_ragged_metadata" in arguments:
            return [arguments["b_ragged_metadata"].n_slices, rows, columns]
        if a.ndim == 3 or (
            b.ndim == 3 and "a_ragged_metadata" not in arguments and not guard_or_false(b.shape[0] == 1)
        ):
            return [b.shape[0], rows, columns]
        return [rows, columns]

    def torch_dtype(self, dtype: Any) -> torch.dtype:
        return self.modules["tensor"].dtype_to_torch_dtype(dtype)

    def update_config(self, config: Any, epilogue: Any) -> None:
        scales = config.c_mx_scale
        if scales is not None and not (isinstance(scales, Tensor) and scales.dtype == torch.uint8):
            config.c_mx_scale = data_of(scales).view(torch.uint8)

    def bit_matrix(self, words: Tensor, n_rows: int | Tensor, n_experts: int) -> Any:
        module = self.modules["topk"]
        return with_shape(module.wrap_torch_tensor(words, dtype=module.BIT, shape=[0, 0]), n_rows, n_experts)
