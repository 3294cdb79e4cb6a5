"""Choosing a device, and its memory, in bytes."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from tracetune import ranks
from tracetune.errors import InputError

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
"""Options of glibc's `mallopt`."""


def choose_device(device: str) -> torch.device:
    if device == "spread" and ranks.count() > 1:
        raise InputError("--device spread is for one process. Run it without `accelerate launch`.")
    place = ranks.state().device if device in ("auto", "spread") else device
    try:
        return torch.empty(0, device=place).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"There is no device '{device}' here. Use --device auto.") from error


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def used_memory(device: torch.device) -> int:
    """The peak on a GPU, and the resident size on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return psutil.Process().memory_info().rss


def is_crowded() -> bool:
    """Whether this process holds over a third of the machine's memory."""
    return used_memory(torch.device("cpu")) > psutil.virtual_memory().total / 3


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """Otherwise glibc returns each step's activations to the system, and the next step waits."""
    if device.type != "cpu" or (libc := _glibc()) is None:
        yield
        return
    libc.mallopt(_TRIM_THRESHOLD, -1)
    libc.mallopt(_MMAP_THRESHOLD, 2**28)
    try:
        yield
    finally:  # to the values that it reaches by itself on large arrays
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        release_freed_memory()


def release_freed_memory() -> None:
    """glibc holds on to the gaps in its heap, which after an analysis can be gigabytes."""
    if libc := _glibc():
        libc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
