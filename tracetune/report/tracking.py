"""W&B: online if the user has credentials, and otherwise offline, without a prompt."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracetune.progress import say

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

STEP = "train/step"
"""Charts use this axis. W&B's own step cannot go back, and a resumed run does."""


def sweep_trial() -> str:
    """The name of the trial, when a W&B sweep's agent started this process."""
    return os.environ.get("WANDB_RUN_ID", "") if "WANDB_SWEEP_ID" in os.environ else ""


class Tracker:
    """Starts its run on first use. If W&B fails the work goes on: all results are files too."""

    def __init__(
        self, folder: Path, name: str, job: str, group: str, config: dict[str, Any], active: bool
    ) -> None:
        self._options: dict[str, Any] = {
            "dir": folder,
            "name": name,
            "job_type": job,
            "group": group,
            "config": config,
        }
        self._run: Any = None
        self._active = active

    def log(self, metrics: dict[str, Any]) -> None:
        self._use(lambda wandb, run: run.log(metrics))

    def summary(self, metrics: dict[str, Any]) -> None:
        self._use(lambda wandb, run: run.summary.update(metrics))

    def configure(self, values: dict[str, Any]) -> None:
        self._use(lambda wandb, run: run.config.update(values))

    def table(self, name: str, table: "pd.DataFrame") -> None:
        def log(wandb: Any, run: Any) -> None:
            rows = table.astype(object).where(table.notna(), None).to_numpy().tolist()
            run.log({f"tables/{name}": wandb.Table(list(table.columns), rows)})

        self._use(log)

    def figure(self, name: str, figure: "go.Figure", at: dict[str, int]) -> None:
        self._use(lambda wandb, run: run.log({f"charts/{name}": wandb.Plotly(figure), **at}))

    def page(self, path: Path) -> None:
        html = path.read_text("utf-8")
        self._use(
            lambda wandb, run: run.log(
                {"report": wandb.Html(html, inject=False, data_is_not_path=True)}
            )
        )

    def artifact(self, path: Path, kind: str) -> None:
        def log(wandb: Any, run: Any) -> None:
            artifact, root = wandb.Artifact(path.stem, kind), path if path.is_dir() else path.parent
            # Given a folder, W&B prints its progress even in a silent run.
            for file in filter(Path.is_file, [path, *path.rglob("*")]):
                artifact.add_file(str(file), file.relative_to(root).as_posix())
            run.log_artifact(artifact)

        self._use(log)

    def finish(self, succeeded: bool) -> None:
        if self._run is not None:
            self._active = True
            self._use(lambda wandb, run: run.finish(exit_code=0 if succeeded else 1))

    def _use(self, action: Callable[[Any, Any], object]) -> None:
        if not self._active:
            return
        # W&B's own error reporting starts before it is known whether the run is offline.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        try:
            self._run = self._run or self._start(wandb)
            action(wandb, self._run)
        except Exception as error:
            self._active = False
            say(f"W&B failed ({error}). The results still go to {self._options['dir']}.")

    def _start(self, wandb: Any) -> Any:
        mode = wandb.setup().settings.mode
        if mode == "online" and not wandb.login(prompt=False, verify=False):
            mode = "offline"
        run = wandb.init(
            **self._options,
            project=os.environ.get("WANDB_PROJECT", "tracetune"),
            mode=mode,
            reinit="create_new",
            settings=wandb.Settings(silent=mode != "online", console="off"),
        )
        if run.job_type.startswith("train"):
            run.define_metric("*", step_metric=STEP)
        return run
