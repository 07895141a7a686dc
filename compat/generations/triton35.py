"""Triton 3.5: `routing` and `matmul_ogs`. OpenAI's gpt-oss, vLLM and transformers are written for this one."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from safe_ragged._core.checks import INTEGERS, check_count, check_devices, check_size, check_tensor
from safe_ragged._core.layouts import BLOCK_SIZES
from safe_ragged._core.limits import MAX_ROWS, MAX_SLICES
from safe_ragged.metadata import RaggedTensorMetadata, make_ragged_tensor_metadata
from safe_ragged.routing import Routing, route

from .. import slots
from ..installation import Arguments, Served
from ..results import columns_of
from .release import SWIGLU, Release, with_shape

Routed = tuple[Any, Any, Any]
"""Upstream's `RoutingData`, `GatherIndx` and `ScatterIndx`."""


class Triton35(Release):
    generation = "routing"
    title = "with `routing` and `matmul_ogs` (Triton 3.5)"
    mark = "matmul_ogs", "weight_scale: Tensor"
    served: ClassVar = {
        "topk": Served("topk", "x k apply_softmax dim return_bitmatrix y_indx n_rows"),
        "routing": Served("routing", "logits n_expts_act sm_first expt_indx simulated_ep n_rows"),
        "routing_from_bitmatrix": Served("routing", "expt_indx expt_scal bitmatrix n_expts_tot n_expts_act"),
        "compute_expt_data": Served("routing", "expt_hist n_expts_tot n_gates"),
        "swiglu": SWIGLU,
        "matmul_ogs": Served(
            "matmul_ogs",
            "x w bias routing_data gather_indx scatter_indx precision_config betas gammas out_alpha y "
            "fused_activation epilogue",
        ),
    }
    matmul_name, matmul_input, matmul_output, output_scale = "matmul_ogs", "x", "y", "out_scale"
    untraceable = (
        "routing:sort_tokens",
        "routing:prune_routing",
        "reduction_details.reduce_bitmatrix:sum_bitmatrix_rows",
    )

    def matmul_ogs(self, **arguments: Any) -> Tensor:
        return self.multiply(arguments)

    def matmul_shape(self, arguments: Arguments) -> list[int]:
        x, k = arguments["x"], arguments["routing_data"].n_expts_act if "routing_data" in arguments else 1
        rows = arguments["gather_indx"].src_indx.shape[0] if "gather_indx" in arguments else x.shape[-2]
        if "scatter_indx" in arguments and k > 1:
            rows = arguments["scatter_indx"].src_indx.shape[0] // k
        reduction = arguments["fused_activation"].reduction_n if "fused_activation" in arguments else 1
        return [*x.shape[:-2], rows, columns_of(arguments["w"]) // reduction]

    def bit_matrix(self, words: Tensor, n_rows: int | Tensor, n_experts: int) -> Any:
        bits = self.modules["topk"].Bitmatrix(words, shape=[0, 0])
        return with_shape(bits, n_rows, words.shape[1] * slots.WORD_BITS)

    def topk(
        self,
        x: Any,
        k: int,
        apply_softmax: bool = True,
        dim: int = 1,
        return_bitmatrix: bool = True,
        y_indx: Tensor | None = None,
        n_rows: slots.RowCount = None,
    ) -> tuple[Tensor, Tensor, Any]:
        if not return_bitmatrix:
            raise ValueError(f"return_bitmatrix: expected True, got {return_bitmatrix}")
        choice = slots.check_choice(x, k, apply_softmax, dim, y_indx, n_rows)
        if slots.upstream_chooses(self, choice):
            chosen = self.functions["topk"](x, k, apply_softmax=apply_softmax, y_indx=y_indx, n_rows=n_rows)
            slots.make_gradient_dense(chosen[0])
            return chosen
        weights, ids, routing = slots.choose(choice, by_id=True)
        return weights, ids, self.mask_of(choice, ids, routing)

    def _expt_data(self, metadata: RaggedTensorMetadata) -> Any:
        offsets = {size: metadata.block_offs(size) for size in BLOCK_SIZES}
        # Not `block_schedule`, which would refuse a long slice for a block size that the matmul may never take.
        schedules = {size: metadata.block_schedule_data[row] for row, size in enumerate(BLOCK_SIZES)}
        return self.modules["routing"].ExptData(metadata.slice_sizes, metadata.slice_offs, offsets, schedules)

    def compute_expt_data(self, expt_hist: Tensor | None, n_expts_tot: int, n_gates: int) -> Any:
        if expt_hist is None:
            return self.modules["routing"].ExptData(None, None, None, None)
        check_tensor("expt_hist", expt_hist, ("experts",), (torch.int32,))
        check_count("n_expts_tot", n_expts_tot, 0, expt_hist.shape[0])
        sizes, n_gates = expt_hist[:n_expts_tot], check_count("n_gates", n_gates, 0, MAX_ROWS)
        if self.obstacle("compute_expt_data", sizes) is None:
            return self.functions["compute_expt_data"](slots.fitted_sizes(sizes, n_gates), n_expts_tot, n_gates)
        return self._expt_data(make_ragged_tensor_metadata(sizes, n_gates))

    def _routed(self, weights: Tensor, routing: Routing, n_experts: int, k: int) -> Routed:
        """Upstream's classes for `routing`, with the `weights`, `[tokens, k]`, in the order of the rows."""
        module, slot_of_row, row_of_slot = self.modules["routing"], routing.scatter_indx, routing.row_indx.flatten()
        gates = torch.where(slot_of_row >= 0, weights.flatten()[slot_of_row.clamp(min=0)], 0)
        data = self._expt_data(routing.metadata)
        return (
            module.RoutingData(gates, data.hist, n_experts, k, data),
            module.GatherIndx(slot_of_row, row_of_slot),
            module.ScatterIndx(row_of_slot, slot_of_row),
        )

    def routing_from_bitmatrix(
        self, bitmatrix: Any, expt_scal: Tensor, expt_indx: Tensor, n_expts_tot: int, n_expts_act: int
    ) -> Routed:
        check_tensor("expt_scal", expt_scal, ("tokens", "k"), slots.LOGITS)
        check_tensor("expt_indx", expt_indx, ("tokens", "k"), INTEGERS)
        check_size("expt_indx", expt_indx, 0, expt_scal.shape[0], "the rows of expt_scal")
        check_size("expt_indx", expt_indx, 1, expt_scal.shape[1], "the columns of expt_scal")
        check_devices("expt_scal", expt_scal, expt_indx=expt_indx)
        check_count("n_expts_tot", n_expts_tot, 1, MAX_SLICES)
        if slots.upstream_sorts(self, "routing_from_bitmatrix", expt_indx) and expt_scal.is_contiguous():
            return self.functions["routing_from_bitmatrix"](bitmatrix, expt_scal, expt_indx, n_expts_tot, n_expts_act)
        n_rows = bitmatrix.shape[0]
        slots.check_rows("bitmatrix.shape[0]", n_rows, "expt_indx", expt_indx)
        return self._routed(expt_scal, route(slots.drop_rows(expt_indx, n_rows), n_expts_tot), n_expts_tot, n_expts_act)

    def routing(
        self,
        logits: Any,
        n_expts_act: int,
        sm_first: bool = False,
        expt_indx: Tensor | None = None,
        simulated_ep: int = 1,
        n_rows: slots.RowCount = None,
    ) -> Routed:
        names = "logits", "n_expts_act", "expt_indx"
        choice = slots.check_choice(logits, n_expts_act, not sm_first, 1, expt_indx, n_rows, names)
        n_experts = choice.logits.shape[1]
        if n_experts % check_count("simulated_ep", simulated_ep, 1, n_experts):
            raise ValueError(f"simulated_ep: expected a divisor of the {n_experts} experts, got {simulated_ep}")
        if slots.upstream_chooses(self, choice):
            return self.functions["routing"](logits, n_expts_act, sm_first, expt_indx, simulated_ep, n_rows)
        if sm_first:  # in the logits' dtype, so rounding decides ties as in upstream
            choice = slots.Choice(choice.logits.softmax(1), *choice[1:])
        weights, ids, routing = slots.choose(choice, by_id=True)
        if simulated_ep > 1:
            # Only the first share of the experts remains, and a token's slots for those come first.
            n_experts //= simulated_ep
            ids = torch.where((routing.row_indx >= 0) & (ids < n_experts), ids.long(), -1)
            order = (ids < 0).int().argsort(dim=1, stable=True)
            weights, routing = weights.gather(1, order), route(ids.gather(1, order), n_experts)
        return self._routed(weights, routing, n_experts, choice.k)
