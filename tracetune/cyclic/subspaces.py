"""Learned subspaces: storing them, and patching from one task into another through them."""

import random
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd
import torch

from tracetune.cyclic.das import Basis, Streams, random_basis
from tracetune.cyclic.problems import Problems
from tracetune.errors import InputError
from tracetune.model.model import Identity, Model
from tracetune.stored import read_stored, write_stored

_NEGLIGIBLE = 1e-3


@dataclass(frozen=True, eq=False)
class Subspaces:
    model: Identity
    layer: int
    bases: dict[str, dict[tuple[str, str], Basis]]
    """By task, and then by variable and the sublayer that it follows."""

    def output(self, task: str) -> Basis:
        if task not in self.bases:
            raise InputError(
                f"These subspaces are for {', '.join(self.bases)}. Run `analyze das` on {task}."
            )
        return self.bases[task]["output", "mlp"]

    def require_fit(self, model: Model) -> None:
        model.require_same(self.model, "These subspaces")

    def save(self, folder: Path) -> None:
        bases = [
            {"task": task, "variable": variable, "after": after, "basis": basis.T.tolist()}
            for task, own in self.bases.items()
            for (variable, after), basis in own.items()
        ]
        content = {"model": asdict(self.model), "layer": self.layer, "bases": bases}
        write_stored(folder / "subspaces.json", content)

    @classmethod
    def load(cls, folder: str | Path) -> "Subspaces":
        bases: dict[str, dict[tuple[str, str], Basis]] = {}
        with read_stored(Path(folder, "subspaces.json"), "analyze das") as saved:
            for row in saved["bases"]:
                own = bases.setdefault(row["task"], {})
                own[row["variable"], row["after"]] = torch.tensor(row["basis"]).T
            return cls(Identity(**saved["model"]), saved["layer"], bases)


def patch_across(
    subspaces: Subspaces, source: Problems, target: Problems, pairs: int = 512, seed: int = 0
) -> pd.DataFrame:
    """Swap the output subspace after the MLP, from any prompt of one task into any of another.

    `sum` is the probability of the target's answer to the source's sum. Where a cycle has wrapped
    that sum, `wrapped` is the probability of its answer to the wrapped number.
    """
    draw, largest = random.Random(seed), max(problem.sum for problem in target.all)
    usable = [problem for problem in source.all if problem.sum <= largest]
    if not usable:
        return pd.DataFrame()
    givers, takers = draw.choices(usable, k=pairs), draw.choices(target.all, k=pairs)
    given = Streams.of(source, givers, subspaces.layer).at("mlp", givers)
    streams = Streams.of(target, takers, subspaces.layer)

    own, other = (subspaces.output(each.task.name) for each in (source, target))
    axes, values, _ = torch.linalg.svd(torch.cat([own, other], 1), full_matrices=False)
    union = axes[:, values > _NEGLIGIBLE * values[0]]
    control = random_basis(len(union), union.shape[1], torch.Generator().manual_seed(seed))
    bases = {
        "none": union[:, :0],
        "both": union,
        "source's": own,
        "target's": other,
        "random": control,
    }

    numbers = [(p.sum, source.task.wrap(p.sum)) for p in givers]
    columns = torch.tensor(
        [[target.task.answers.index(target.task.wrap(n)) for n in row] for row in numbers]
    )
    differs, rows = columns[:, 0] != columns[:, 1], []
    for name, basis in bases.items():
        edits = streams.swaps("mlp", takers, given, basis.to(given))
        prompts = [taker.edited(edit) for taker, edit in zip(takers, edits, strict=True)]
        whole, wrapped = target.probabilities(prompts).gather(1, columns).T
        means = (
            whole.mean(),
            whole.std() / pairs**0.5,
            whole[differs].mean(),
            wrapped[differs].mean(),
        )
        rows.append((source.task.name, target.task.name, name, *map(float, means)))
    measures = ["sum", "stderr", "sum_where_wrapped", "wrapped"]
    return pd.DataFrame(rows, columns=["source", "target", "subspace", *measures])
