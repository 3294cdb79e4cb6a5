"""The processes as a grid: those in a row split the latents, and the rows split the batch."""

import torch
import torch.distributed as dist
from torch import Tensor

from tracetune import ranks
from tracetune.errors import InputError


class Group:
    """Some of the processes. Of just one, every method returns its argument."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.size, self.index = (group.size(), group.rank()) if group else (1, 0)

    def sum(self, values: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(values, group=self._group)
        return values

    def cat(self, values: Tensor, dim: int = 0) -> Tensor:
        if self.size == 1:
            return values
        parts = [values.new_empty(values.shape) for _ in range(self.size)]
        dist.all_gather(parts, values.contiguous(), self._group)
        return torch.cat(parts, dim)


def make_groups(shards: int) -> tuple[Group, Group]:
    """Those that hold the other latents of this copy, and those that hold the same latents."""
    if ranks.count() % shards:
        raise InputError(
            f"--shards {shards} needs a multiple of {shards} processes, and there are "
            f"{ranks.count()}. Start them with `accelerate launch`, or lower --shards."
        )
    if ranks.count() == 1:
        return Group(), Group()
    mesh = dist.init_device_mesh(ranks.state().device.type, (ranks.count() // shards, shards))
    return Group(mesh.get_group(1)), Group(mesh.get_group(0))
