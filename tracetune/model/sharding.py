"""Reading weights that ZeRO-3 has split among processes."""

from contextlib import AbstractContextManager, nullcontext

from torch import nn


def is_sharded(network: nn.Module) -> bool:
    return any(hasattr(parameter, "ds_id") for parameter in network.parameters())


def gathered(parameter: nn.Parameter) -> AbstractContextManager[object]:
    """Within this the parameter is whole. All processes must enter it together."""
    if not hasattr(parameter, "ds_id"):
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters([parameter])
