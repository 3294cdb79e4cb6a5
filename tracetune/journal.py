"""Keeping each example's result as it comes, so that an interrupted run goes on from there."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tracetune import ranks
from tracetune.progress import say, track

_folder: ContextVar[Path | None] = ContextVar("journal", default=None)


@contextmanager
def journal_in(folder: Path | None) -> Iterator[None]:
    """The folder must be that of one run's inputs."""
    token = _folder.set(folder)
    try:
        yield
    finally:
        _folder.reset(token)


def close_journal() -> None:
    """For the rest of the run, the same work may give another result."""
    _folder.set(None)


def journaled(
    label: str, keys: Sequence[object], work: Callable[[list[int]], Iterable[tuple[int, Any]]]
) -> list[Any]:
    """A JSON value for each key. `work` gets indexes, and yields each value with its place."""
    folder = _folder.get()
    names = [hashlib.sha256(repr((label, key)).encode()).hexdigest()[:24] for key in keys]
    known = dict(_entries(folder)) if folder else {}
    results = {index: known[name] for index, name in enumerate(names) if name in known}
    if results:
        say(f"{label}: {len(results)} of {len(keys)} were done already.")
    missing = [index for index in range(len(keys)) if index not in results]
    for place, value in track(work(missing) if missing else (), label, len(missing)):
        results[missing[place]] = value
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / f"journal-{ranks.index()}.jsonl").open("a", encoding="utf-8") as file:
                # The line break comes first, in case a kill cut the last entry short.
                file.write("\n" + json.dumps([names[missing[place]], value]))
    return [results[index] for index in range(len(keys))]


def _entries(folder: Path) -> Iterator[tuple[str, Any]]:
    for path in folder.glob("journal-*.jsonl"):
        for line in path.read_text("utf-8").split("\n"):
            try:
                yield json.loads(line)
            except ValueError:
                continue
