"""Messages and progress on standard error, from the main process only."""

import time
from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import track as bar

from tracetune import ranks

_SECONDS_BETWEEN_LINES = 20
_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    if ranks.is_main():
        _console.print(message)


def track[Item](items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    """Show a bar on a terminal, and an occasional line in a log file."""
    if _console.is_terminal and ranks.is_main():
        yield from bar(items, label, total, console=_console, transient=True)
        return
    last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            say(f"{label}: {done}/{total}")
            last = time.monotonic()
