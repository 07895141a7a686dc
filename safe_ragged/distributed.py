"""Expert parallelism by all-to-all: each rank keeps its own tokens, and holds some of the experts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from ._core.agreement import Call, check_same_call, check_same_layer
from ._core.dispatch import autocast, needs_grad
from ._core.sharding import reset_linear
from ._core.torch_private import all_to_all
from .combine import combine, spread
from .layer import MoE, WideLinear
from .moe import moe_experts
from .routing import Routing, route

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

    def reset_parameters(self) -> None:
        reset_linear(self)


def _send(rows: Tensor, n_sent: list[int], n_received: list[int], mesh: DeviceMesh) -> Tensor:
    """PyTorch's differentiable all-to-all has no kernel under `inference_mode`."""
    if torch.is_grad_enabled():
        return all_to_all(rows, n_sent, n_received, mesh)
    out = rows.new_empty((sum(n_received), *rows.shape[1:]))
    torch.distributed.all_to_all_single(out, rows, n_received, n_sent, mesh.get_group())
    return out


def _join_backward(x: Tensor, trained: list[nn.Parameter], never: Tensor) -> Tensor:
    """`x`, made to require a gradient, so that this rank joins the exchange of the other ranks' gradients.

    Neither `autograd.grad` nor a compiler can drop that exchange if it leads to a parameter. `never` is false, which
    only the data shows, so the parameter gets exactly 0 from it.
    """
    if not trained:
        return x if x.requires_grad else x.detach().requires_grad_()
    smallest: Any = trained[0]
    for parameter in trained:
        smallest = parameter if parameter.numel() < smallest.numel() else smallest
    return torch.where(never, smallest.to_local().flatten()[0].to(x.dtype), x)


class _Arrived(NamedTuple):
    counts: Tensor
    """`[ranks * local experts]`: the rows that each rank has for each of this one's experts."""
    n_sent: list[int]
    """The rows for each rank."""
    n_received: list[int]
    highest: Call
    differences: Call


@dataclass
class _Exchange:
    """`moe_experts`, for matrices that are sharded over `mesh`. Every rank must call it, even without tokens."""

    mesh: DeviceMesh
    number: Tensor | int = 0
    """Tells this layer from others. One that an older release pickled has none."""

    def _swap_counts(self, sent: Tensor, call: Call) -> _Arrived:
        """Send each rank the counts of its experts, and `call`."""
        n_ranks, n_fields = self.mesh.size(), len(call)
        sent, ones = sent.view(n_ranks, -1), sent.new_ones((n_ranks, 1))
        # Made on the device, since a copy from the host would wait for it.
        message = torch.cat([sent, *[ones * field for field in call]], 1)
        arrived = _send(message, [1] * n_ranks, [1] * n_ranks, self.mesh)
        counts, calls = arrived[:, :-n_fields], arrived[:, -n_fields:]
        highest = calls.amax(0)
        # The one place where the host waits: the collective takes its sizes as numbers. Inductor would copy them
        # one by one without `cpu()`.
        numbers = torch.cat([highest, highest - calls.amin(0), sent.sum(1), counts.sum(1)]).cpu().tolist()
        fields, sizes = numbers[: 2 * n_fields], numbers[2 * n_fields :]
        return _Arrived(
            counts.flatten(), sizes[:n_ranks], sizes[n_ranks:], Call(*fields[:n_fields]), Call(*fields[n_fields:])
        )

    def abandon(self, layer: MoE) -> None:
        """Tell the ranks that wait for this one's counts that it has refused its arguments."""
        if not torch.compiler.is_compiling():
            counts = torch.zeros(layer.n_experts, dtype=torch.int64, device=self.mesh.device_type)
            self._swap_counts(counts, Call(failed=1))

    def __call__(self, layer: MoE, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        x, n_local = autocast(x)[0], layer.n_experts // self.mesh.size()
        w_up, w_down, b_up, b_down = [_local(getattr(layer, name)) for name in _EXPERTS]
        trained = [parameter for parameter in layer.parameters() if needs_grad(parameter)]
        # A graph cannot ask the other ranks whether it has to join in, so it does whenever it can.
        is_compiled = torch.compiler.is_compiling()
        wants = needs_grad(x) or (is_compiled and len(trained) > 0)
        refuses = not wants and (is_compiled or not torch.is_grad_enabled())

        # A rank holds consecutive experts, so rows that are sorted by expert are sorted by rank.
        routing = route(expert_ids, layer.n_experts)
        sent = routing.metadata.slice_sizes.long()
        call = Call.of(layer, self.number, x.dtype, wants, refuses)
        received, n_sent, n_received, highest, differences = self._swap_counts(sent, call)
        check_same_call(highest, differences, x.dtype)
        for size in (*n_sent, *n_received):
            torch._check(size >= 0)
        if wants != needs_grad(x) or (not is_compiled and differences.wants_gradient):
            x = _join_backward(x, trained, received[0] < 0)

        slots, tokens = routing.scatter_indx.narrow(0, 0, sum(n_sent)), routing.gather_indx.narrow(0, 0, sum(n_sent))
        routing = Routing(routing.metadata, slots, tokens, routing.row_indx)
        rows = _send(spread(x, routing), n_sent, n_received, self.mesh)
        ids = torch.repeat_interleave(received, output_size=sum(n_received))[:, None] % n_local
        rows = moe_experts(
            rows, ids, rows.new_ones(ids.shape), w_up, w_down, b_up=b_up, b_down=b_down, activation=layer.activation
        )
        return combine(_send(rows, n_received, n_sent, self.mesh), weights, routing)


def shard_experts(layer: MoE, mesh: DeviceMesh) -> MoE:
    """Shard the experts of `layer` over `mesh`, in place, and return it.

    Every parameter becomes a `DTensor` with the values of the mesh's first rank: the experts' are sharded, and those of
    the router and the shared expert are replicated. Their gradients are those of the mean of the ranks' losses. Call it
    before `fully_shard`, and before you make the optimizer.

    Args:
        layer: A `MoE` whose experts are not quantised. It may be on the meta device. Every rank passes one with
            the same options, shapes and dtypes.
        mesh: One dimension, whose size divides the expert count.
    """
    if not isinstance(layer, MoE):
        raise TypeError(f"layer: expected a MoE, got {type(layer).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh: expected a DeviceMesh, got {type(mesh).__name__}")
    number = check_same_layer(layer, mesh) if mesh.ndim == 1 else None  # first, so that all ranks raise what follows
    if number is None or layer.n_experts % mesh.size():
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
    layer.exchange = _Exchange(mesh, torch.tensor(number, device=mesh.device_type))
    return layer
