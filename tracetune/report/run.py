"""Recording a command's results: as files, in W&B, on the terminal and in a page."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from tracetune import ranks
from tracetune.errors import InputError
from tracetune.journal import journal_in
from tracetune.progress import say
from tracetune.report.folder import RunFolder
from tracetune.report.page import Section, save_sections, show, table_section, write_page
from tracetune.report.tracking import STEP, Tracker
from tracetune.settings import ModelSettings, RunSettings
lazy from tracetune.model.device import choose_device
lazy from tracetune.model.precision import choose_precision

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

    from tracetune.interpret.trace import Trace
    from tracetune.steering.sweep import Sweep

_nested = ContextVar("nested", default=False)


class Run:
    """Only the main process records. On the others, every method does nothing."""

    def __init__(self, folder: RunFolder) -> None:
        self.draft, self.checkpoints = folder.draft, folder.checkpoints
        self.sections: list[Section] = []
        self.metrics: dict[str, Any] = {}
        out, settings = folder.out.resolve(), folder.settings
        parent = f"{out.parent.name}-{hashlib.sha256(bytes(out.parent)).hexdigest()[:6]}"
        self.out, self.group = folder.out, settings.group or parent
        self.tracker = Tracker(
            out, out.name, folder.command, self.group, asdict(settings), ranks.is_main()
        )

    def note(self, *texts: str) -> None:
        for text in texts:
            say(text)
            self.sections.append({"text": text})

    def summary(self, metrics: Mapping[str, Any]) -> None:
        self.metrics |= metrics

    def log(self, metrics: Mapping[str, float]) -> None:
        """A row of the history, which continues over restarts in metrics.jsonl."""
        self.tracker.log(dict(metrics))
        if ranks.is_main():
            with (self.draft / "metrics.jsonl").open("a", encoding="utf-8") as history:
                # The line break comes first, in case a kill cut the last row short.
                history.write("\n" * bool(history.tell()) + json.dumps(metrics))

    def history(self) -> "pd.DataFrame":
        """A row for each step. Of a step that was run again after a restart, the later values."""
        import pandas as pd

        lines = ranks.on_main(
            lambda: (self.draft / "metrics.jsonl").read_text("utf-8").splitlines()
        )
        rows = [json.loads(line) for line in lines if line.endswith("}")]
        return pd.DataFrame(rows).groupby(STEP).last()

    def table(self, name: str, table: "pd.DataFrame", title: str = "", rows: int = 10) -> None:
        """Write `name`.csv. With a title, the first rows also go to the terminal and the page."""
        plain = table.map(_as_text).rename(columns=_as_text)
        self.save(lambda folder: plain.to_csv(folder / f"{name}.csv", index=False))
        self.tracker.table(name, table)
        if title:
            self.sections.append(table_section(title, table.head(rows)))
            show(self.sections[-1:])

    def figure(self, name: str, figure: "go.Figure", step: int | None = None) -> None:
        """A figure at a `step` of training goes to W&B alone."""
        self.tracker.figure(name, figure, {} if step is None else {STEP: step})
        if step is None:
            self.sections.append({"figure": json.loads(figure.to_json())})

    def traces(self, traces: Sequence["Trace"]) -> None:
        """Draw them in the page, which then goes to W&B too."""
        self.sections += [{"trace": asdict(trace)} for trace in traces]

    def sweep(self, sweep: "Sweep", title: str) -> None:
        self.table("overview", sweep.overview(), title, rows=len(sweep.chosen))
        self.table("sweep", sweep.table())
        self.table("trials", sweep.trials)
        for measure in (*sweep.rates, *sweep.means):
            self.figure(measure, sweep.figure(measure))
        self.summary(sweep.metrics())

    def save(self, write: Callable[[Path], object], name: str = "", artifact: str = "") -> None:
        """Call `write` with the folder, or with the path of `name` in it."""
        if ranks.is_main():
            write(self.draft / name)
        if artifact:
            self.artifact(name, artifact)

    def artifact(self, name: str, kind: str) -> None:
        self.tracker.artifact(self.draft / name, kind)


@contextmanager
def open_run(command: str, settings: RunSettings) -> Iterator[Run]:
    """Raises UpToDate if the folder holds the results of these inputs already."""
    folder = RunFolder(command, settings)
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(locked(folder.out))
            folder.claim(supersede=_nested.get())

        def publish() -> None:
            save_sections(folder.draft, run.sections)
            write_page(folder.draft / "report.html", f"tracetune {command}", {"": run.sections})
            if any("trace" in section for section in run.sections):
                run.tracker.page(folder.draft / "report.html")
            run.tracker.summary(run.metrics)
            run.tracker.configure(used := {"precision": _precision(settings)})
            folder.publish({"metrics": run.metrics, **used})

        ranks.on_main(claim)
        run, succeeded = Run(folder), False
        try:
            with journal_in(folder.checkpoints):
                yield run
            ranks.on_main(publish)
            succeeded = True
        finally:
            run.tracker.finish(succeeded)
    if not _nested.get():
        say(f"Wrote {folder.out}")


@contextmanager
def as_parts() -> Iterator[None]:
    """Runs within this are parts of a larger one, and set aside the results of other inputs."""
    token = _nested.set(True)
    try:
        yield
    finally:
        _nested.reset(token)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(
            f"Another run is writing to {folder}. Wait, or choose another --out."
        ) from error
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from error
    with lock:
        yield


def _precision(settings: RunSettings) -> dict[str, str]:
    """Of the matrix products, in each kind of work that the command does."""
    if not isinstance(settings, ModelSettings) or not settings.work():
        return {}
    precision = choose_precision(settings.dtype, choose_device(settings.device))
    used = {w: precision.analysis if w == "analysis" else precision.fast for w in settings.work()}
    return {work: str(dtype).removeprefix("torch.") for work, dtype in used.items()}


def _as_text(cell: Any) -> Any:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""
    formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula else cell
