"""Sharing work among the processes of an `accelerate launch`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING

from tracetune.errors import InputError, UpToDate

if TYPE_CHECKING:
    from accelerate import PartialState


_PATIENCE = timedelta(hours=3)
"""One process may wait long for another's share, or for the main one to save a whole model."""
_in_step = ContextVar("in_step", default=False)


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def index() -> int:
    return int(os.environ.get("RANK", 0))


def is_main() -> bool:
    return index() == 0


def state() -> "PartialState":
    """Join the other processes. Without `cpu=True`, each CPU process believes it is alone."""
    import torch
    from accelerate import PartialState

    return PartialState(cpu=not torch.accelerator.is_available(), timeout=_PATIENCE)


def gather[Result](results: list[Result]) -> list[Result]:
    """Every process's results, in rank order, on every process."""
    if count() == 1:
        return results
    import torch.distributed

    state()
    parts: list[list[Result]] = [[] for _ in range(count())]
    torch.distributed.all_gather_object(parts, results)
    return [result for part in parts for result in part]


def spread[Item, Result](
    work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
) -> list[Result]:
    """`work(items)`, with each process doing its share."""
    if _in_step.get():
        return work(items)
    share = items[len(items) * index() // count() : len(items) * (index() + 1) // count()]
    return _together(lambda: work(share) if share else [])


@contextmanager
def in_step() -> Iterator[None]:
    """Within this, `spread` gives every process all of the work."""
    token = _in_step.set(True)
    try:
        yield
    finally:
        _in_step.reset(token)


def on_main[Result](work: Callable[[], Result]) -> Result:
    """Once all are here, the main process does the work, and all get its result."""
    gather([])
    return _together(lambda: [work()] if is_main() else [])[0]


def _together[Result](work: Callable[[], list[Result]]) -> list[Result]:
    """`gather(work())`. If one process refuses, all do, and the main one can say why."""
    outcome: list[Result] | Exception
    try:
        outcome = work()
    except (InputError, UpToDate) as refusal:
        outcome = refusal
    results = []
    for part in gather([outcome]):
        if isinstance(part, Exception):
            raise part
        results += part
    return results
