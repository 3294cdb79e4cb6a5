"""Settings that the commands on cyclic tasks share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

import tracetune as tt
from tracetune.errors import InputError
from tracetune.settings import PATH, POSITIVE, ModelSettings, Seeded

if TYPE_CHECKING:
    from tracetune.model.model import Input


@dataclass(frozen=True, kw_only=True)
class CycleOptions(Seeded):
    """How to pose a cyclic task."""

    style: Literal["auto", "chat", "plain"] = "auto"
    """Through the chat template, or as plain text. `auto` uses the template if there is one."""
    offsets: Literal["digits", "words"] = "digits"
    """How a cycle's offsets are written."""
    limit: Annotated[int, POSITIVE] = 1200
    """A task with more prompts than this is sampled."""
    min_accuracy: float = 0.25
    """Stop if the model answers a smaller share of a task's prompts."""


@dataclass(frozen=True, kw_only=True)
class TaskSettings(CycleOptions):
    task: Annotated[tuple[str, ...], PATH] = ("months",)
    """One or more of months, weekdays, hours, addition, and YAML files of your own cycles."""
    largest: Annotated[int, POSITIVE] = 100
    """Addition's largest operand."""

    def load_tasks(self) -> list["tt.Task"]:
        tasks = [tt.load_task(name, self.largest) for name in self.task]
        if not tasks or len({task.name for task in tasks}) < len(tasks):
            raise InputError("Give --task one or more tasks, each with a name of its own.")
        return tasks


@dataclass(frozen=True, kw_only=True)
class CycleSettings(TaskSettings, ModelSettings):
    def load_problems(self, run: "tt.Run", *inputs: "Input") -> list["tt.Problems"]:
        tasks, model = self.load_tasks(), self.load_model(*inputs)
        posed = [tt.pose_for_study(model, task, self) for task in tasks]
        run.note(" ".join(problems.describe() for problems in posed))
        run.summary({f"accuracy/{p.task.name}": len(p.correct) / len(p.all) for p in posed})
        return posed


@dataclass(frozen=True, kw_only=True)
class SearchOptions(Seeded):
    """How to search for subspaces. The defaults are those of Feucht et al."""

    ranks: tuple[int, ...] = (1, 2, 4, 8, 16)
    """The numbers of dimensions to try."""
    pairs: Annotated[int, POSITIVE] = 3584
    """How many pairs to train on. An eighth as many validate, test, and patch between tasks."""
    epochs: Annotated[int, POSITIVE] = 8
    """Passes over the pairs."""
    batch_size: Annotated[int, POSITIVE] = 16
    """Pairs in each step."""
    lr: Annotated[float, POSITIVE] = 1e-4
    """Adam's learning rate."""
