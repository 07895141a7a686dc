"""Triton 3.6: ragged metadata, with `matmul_ogs`."""

from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor

from ..installation import Arguments, Served
from ..results import columns_of, reduction
from .ragged import SERVED, RaggedRelease
from .release import with_shape


class Triton36(RaggedRelease):
    generation = "matmul_ogs"
    title = "with ragged metadata and `matmul_ogs` (Triton 3.6)"
    mark = "matmul_ogs", "RaggedTensorMetadata"
    served: ClassVar = SERVED | {
        "matmul_ogs": Served(
            "matmul_ogs",
            "x w bias routing_data gather_indx scatter_indx precision_config betas gammas out_alpha y "
            "fused_activation epilogue y_acc_in inner_routing_data",
        )
    }
    matmul_name, matmul_input, matmul_output, output_scale = "matmul_ogs", "x", "y", "out_scale"
    slots_by_id = True

    def matmul_ogs(self, **arguments: Any) -> Tensor:
        data = arguments.get("routing_data")
        # vLLM passes a method as the histogram. Upstream only asks whether there is one.
        if data is not None and not isinstance(data.expt_hist, (Tensor, type(None))):
            counts = data.n_expts_tot, data.n_expts_act
            arguments["routing_data"] = type(data)(
                data.gate_scal, data.expt_data.slice_sizes, *counts, data.expt_data, data.expected_tokens_per_expt
            )
        return self.multiply(arguments)

    def matmul_shape(self, arguments: Arguments) -> list[int]:
        x, k = arguments["x"], arguments["routing_data"].n_expts_act if "routing_data" in arguments else 1
        rows = arguments["gather_indx"].src_indx.shape[0] if "gather_indx" in arguments else x.shape[-2]
        if "scatter_indx" in arguments:
            rows = arguments["scatter_indx"].src_indx.shape[0] // k
        inner = arguments.get("inner_routing_data")
        batch = x.shape[:-2] if inner is None else [inner.base.n_expts_tot]
        return [*batch, rows, columns_of(arguments["w"]) // reduction(arguments.get("fused_activation"))]

    def bit_matrix(self, words: Tensor, n_rows: int | Tensor, n_experts: int) -> Any:
        module = self.modules["tensor"]
        return with_shape(module.Bitmatrix(words, dtype=module.BIT, shape=[0, 0]), n_rows, n_experts)
