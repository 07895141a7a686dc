"""What a layer does differently once its parameters are `DTensor`s, through `shard_experts` or FSDP2.

The import of that class is slow, so it waits until there is one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.tensor import DTensor


def is_sharded(value: object) -> TypeGuard[DTensor]:
    return hasattr(value, "placements")


@torch.no_grad()
def draw_uniform(parameter: Tensor, bound: float) -> None:
    """Fill `parameter` from `[-bound, bound]`. Shards differ and replicas agree, however the ranks are seeded.

    For a `DTensor` it is a collective: the mesh's first rank draws the seed.
    """
    if not is_sharded(parameter):
        nn.init.uniform_(parameter, -bound, bound)
    elif not parameter.is_meta:
        from torch.distributed.tensor import distribute_tensor

        mesh, shard = parameter.device_mesh, 0
        seed = int(distribute_tensor(torch.randint(2**62, (1,), device="cpu"), mesh).to_local())
        for dim, placement in enumerate(parameter.placements):
            if not placement.is_replicate():
                shard = shard * mesh.size(dim) + mesh.get_local_rank(dim)
        local = parameter.to_local()
        local.uniform_(-bound, bound, generator=torch.Generator(local.device).manual_seed(seed + shard))


def reset_linear(linear: nn.Linear) -> None:
    """`nn.Linear.reset_parameters`, through `draw_uniform`."""
    for parameter in linear.parameters(recurse=False):
        draw_uniform(parameter, linear.in_features**-0.5)


def groups_beyond(group: ProcessGroup | None, layer: nn.Module) -> list[ProcessGroup]:
    """The group of each dimension of the mesh that `layer` is sharded over, or none if `group` has all its ranks."""
    meshes = [parameter.device_mesh for parameter in layer.parameters() if is_sharded(parameter)]
    if not meshes:
        return []
    mesh = max(meshes, key=lambda mesh: mesh.size())
    if group is not None and {*mesh.mesh.flatten().tolist()} <= {*torch.distributed.get_process_group_ranks(group)}:
        return []
    return mesh.get_all_groups()
