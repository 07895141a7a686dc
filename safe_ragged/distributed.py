"""Expert parallelism by all-to-all: each rank keeps its own tokens, and holds some of the experts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from .activations import Activation
from .combine import combine, spread
from .dispatch import autocast
from .layer import MoE, WideLinear
from .moe import moe_experts
from .routing import Routing, route
from .torch_private import all_to_all

__all__ = ["shard_experts"]

_EXPERTS = ("w_up", "w_down", "b_up", "b_down")


class _MeanGradient(torch.autograd.Function):
    """Makes a parameter's gradient that of the mean of the ranks' losses, as DDP and FSDP do.

    An expert's gradient arrives summed over the ranks, and that of a replica does not.
    """

    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: DeviceMesh, is_replica: bool) -> Tensor:
        ctx.mesh, ctx.is_replica = mesh, is_replica
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad / ctx.mesh.size()
        if ctx.is_replica:
            grad = grad.contiguous()
            torch.distributed.all_reduce(grad, group=ctx.mesh.get_group())
        return grad, None, None


def _local(parameter: Any) -> Any:
    if parameter is None:
        return None
    return _MeanGradient.apply(parameter.to_local(), parameter.device_mesh, parameter.placements[0].is_replicate())


class _ReplicatedLinear(nn.Linear):
    """A `WideLinear` with replicated parameters, for a rank's own tokens."""

    def forward(self, input: Tensor) -> Tensor:
        return WideLinear.apply_to(input, _local(self.weight), _local(self.bias))


def _send(rows: Tensor, n_sent: list[int], n_received: list[int], mesh: DeviceMesh) -> Tensor:
    """PyTorch's differentiable all-to-all has no kernel under `inference_mode`."""
    if torch.is_grad_enabled():
        return all_to_all(rows, n_sent, n_received, mesh)
    out = rows.new_empty((sum(n_received), *rows.shape[1:]))
    torch.distributed.all_to_all_single(out, rows, n_received, n_sent, mesh.get_group())
    return out


@dataclass
class _Exchange:
    """`moe_experts`, for matrices that are sharded over `mesh`. Every rank must call it, even without tokens."""

    mesh: DeviceMesh

    def __call__(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        w_up: Tensor,
        w_down: Tensor,
        *,
        b_up: Tensor | None,
        b_down: Tensor | None,
        activation: Activation,
    ) -> Tensor:
        n_experts, n_ranks = w_up.shape[0], self.mesh.size()
        n_local = n_experts // n_ranks
        # A rank holds consecutive experts, so rows that are sorted by expert are sorted by rank.
        routing = route(expert_ids, n_experts)
        sent = routing.metadata.slice_sizes.long()
        received = _send(sent, [n_local] * n_ranks, [n_local] * n_ranks, self.mesh)
        # The one place where the host waits: the collective takes its sizes as numbers.
        n_sent, n_received = torch.stack([sent, received]).view(2, n_ranks, n_local).sum(2).tolist()
        for size in (*n_sent, *n_received):
            torch._check(size >= 0)

        slots, tokens = routing.scatter_indx.narrow(0, 0, sum(n_sent)), routing.gather_indx.narrow(0, 0, sum(n_sent))
        routing = Routing(routing.metadata, slots, tokens, routing.row_indx)
        rows = _send(spread(autocast(x)[0], routing), n_sent, n_received, self.mesh)
        ids = torch.repeat_interleave(received, output_size=sum(n_received))[:, None] % n_local
        rows = moe_experts(
            rows, ids, rows.new_ones(ids.shape), _local(w_up), _local(w_down),
            b_up=_local(b_up), b_down=_local(b_down), activation=activation,
        )  # fmt: skip
        return combine(_send(rows, n_received, n_sent, self.mesh), weights, routing)


def shard_experts(layer: MoE, mesh: DeviceMesh) -> MoE:
    """Shard the experts of `layer` over `mesh`, in place, and return it.

    Every parameter becomes a `DTensor` with the values of the mesh's first rank: the experts' are sharded, and those of
    the router and the shared expert are replicated. Their gradients are those of the mean of the ranks' losses. Call it
    before `fully_shard`, and before you make the optimizer.

    Args:
        layer: A `MoE` whose experts are not quantised. It may be on the meta device.
        mesh: One dimension, whose size divides the expert count.
    """
    if not isinstance(layer, MoE):
        raise TypeError(f"layer: expected a MoE, got {type(layer).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh: expected a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1 or layer.n_experts % mesh.size():
        raise ValueError(
            f"mesh: expected one dimension whose size divides the {layer.n_experts} experts, got {list(mesh.shape)}"
        )
    if not isinstance(layer.w_up, nn.Parameter) or not isinstance(layer.w_down, nn.Parameter):
        raise TypeError("layer: expected experts whose matrices are parameters, got quantised or parametrised ones")
    linears = {name: child for name, child in layer.named_children() if type(child) in (nn.Linear, WideLinear)}
    for name, parameter in layer.named_parameters():
        if isinstance(parameter, DTensor):
            raise ValueError(f"layer: expected one that is not sharded yet, got the DTensor {name}")
        if name not in _EXPERTS and name.rpartition(".")[0] not in {"router", "shared_up", "shared_down"} & {*linears}:
            raise ValueError(f"layer: expected only MoE's own parameters, got {name}, which the ranks would not share")

    for module in (layer, *linears.values()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            values = distribute_tensor(parameter.detach(), mesh, [Shard(0) if module is layer else Replicate()])
            module.register_parameter(name, nn.Parameter(values, parameter.requires_grad))
        if module is not layer:
            module.__class__ = _ReplicatedLinear
    if layer.choice_bias is not None:
        layer.choice_bias = distribute_tensor(layer.choice_bias, mesh, [Replicate()]).to_local()
    layer.exchange = _Exchange(mesh)
    return layer
