"""Checkpoints that appear whole or not at all, and the signal that asks for one."""

import errno
import os
import pickle
import re
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from tracetune import ranks
from tracetune.errors import InputError
from tracetune.stored import read_stored, write_stored

_FAILED_WRITE = "iostream error|file write failed|unexpected pos"
"""What `torch.save` says of a full disk."""
_KEPT = 2
"""The newest may turn out to give a non-finite loss, so the one before it stays too."""


class State(Protocol):
    name: str
    """Only a state of the same name can load what this one saves."""

    def save(self, folder: Path) -> None: ...
    def load(self, folder: Path) -> None: ...


class Checkpoints:
    """A folder `step-N` for each. Every process must call these methods, and see the folder."""

    def __init__(self, folder: Path, state: State) -> None:
        self.folder, self.state = folder, state

    def steps(self) -> list[int]:
        return sorted(int(path.name.removeprefix("step-")) for path in self.folder.glob("step-*"))

    def save(self, step: int) -> None:
        draft = self.folder / "draft"

        def clear() -> None:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)

        def publish() -> None:
            write_stored(draft / "checkpoint.json", {"step": step, "backend": self.state.name})
            _flush(draft)
            draft.rename(self.folder / f"step-{step}")
            for old in self.steps()[:-_KEPT]:
                self.discard(old)

        ranks.on_main(clear)
        try:
            self.state.save(draft)
        except RuntimeError as error:
            if not re.search(_FAILED_WRITE, str(error)):
                raise
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(draft)) from error
        ranks.on_main(publish)

    def discard(self, step: int) -> None:
        if ranks.is_main() and step in self.steps():
            # Renamed first, so that a kill cannot leave half a checkpoint under its own name.
            shutil.rmtree(self.folder / "discarded", ignore_errors=True)
            shutil.rmtree((self.folder / f"step-{step}").rename(self.folder / "discarded"))

    def resume(self) -> int:
        """Load the newest checkpoint, and return its step, or 0 if there is none."""
        step = max(self.steps(), default=0)
        if not step:
            return 0
        folder = self.folder / f"step-{step}"
        with read_stored(folder / "checkpoint.json", "train ssft") as saved:
            if saved["backend"] != self.state.name:
                raise InputError(
                    f"{folder} is for {saved['backend']} training, and this is {self.state.name}. "
                    f"Launch as before, or delete {self.folder} to start again."
                )
        try:
            self.state.load(folder)
        except (OSError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
            raise InputError(
                f"{folder} is damaged ({error}). Delete it to resume from the checkpoint before it."
            ) from error
        return step


def _flush(folder: Path) -> None:
    """A machine that loses power must not keep the rename and lose the content."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


@contextmanager
def deferred_stop() -> Iterator[threading.Event]:
    """Within this, SIGTERM or Ctrl-C sets an event in place of ending the process.

    A second Ctrl-C does not wait.
    """
    received = threading.Event()

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and received.is_set():
            raise KeyboardInterrupt
        received.set()

    in_main = threading.current_thread() is threading.main_thread()
    stops = (signal.SIGTERM, signal.SIGINT) if in_main else ()
    # A shell starts background jobs deaf to Ctrl-C, and they stay so.
    heard = [number for number in stops if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, note) for number in heard}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
