"""Set evaluations side by side, with paired intervals on their differences from the first."""

from dataclasses import dataclass
from typing import Annotated

import tracetune as tt
from tracetune.settings import PATH, RunSettings


@dataclass(frozen=True, kw_only=True)
class Settings(RunSettings):
    runs: Annotated[tuple[str, ...], PATH]
    """Folders that `analyze evaluate` wrote. The first is the baseline."""


def main(settings: Settings) -> None:
    with tt.open_run("analyze compare", settings) as run:
        comparison = tt.compare(tt.load_evaluations(settings.runs))

        title = "Accuracy in %, and its change with a paired 95% interval"
        run.table("overview", comparison.wide(), title, rows=len(settings.runs))
        run.table("comparison", comparison.table)
        run.figure("changes", comparison.figure())
        run.summary(comparison.metrics())


if __name__ == "__main__":
    tt.launch(__name__)
