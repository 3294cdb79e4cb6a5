"""An evaluation's results, and the two files that hold them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from tracetune.data.files import read_rows
from tracetune.errors import InputError
from tracetune.evaluation.intervals import Estimate, proportion
from tracetune.stored import read_stored, write_stored


@dataclass(frozen=True)
class Record:
    set: str
    question: str
    choices: list[str]
    answer: str
    prediction: str | None
    """None if the reply states no answer. That counts as wrong."""
    correct: bool
    reply: str


@dataclass(frozen=True)
class Evaluation:
    """The first set is the one in domain."""

    records: list[Record]
    model: str
    tuned_parameters: int = 0

    @property
    def sets(self) -> dict[str, list[Record]]:
        sets: dict[str, list[Record]] = {}
        for record in self.records:
            sets.setdefault(record.set, []).append(record)
        return sets

    def accuracy(self, name: str | None = None) -> Estimate:
        return proportion([record.correct for record in self.sets[name or self.records[0].set]])

    def _repr_html_(self) -> str:
        return self.table().to_html(index=False)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "set": name,
                "domain": "out" if index else "in",
                "questions": len(records),
                **dict(zip(("accuracy", "low", "high"), self.accuracy(name), strict=True)),
                "unparsed": sum(record.prediction is None for record in records) / len(records),
            }
            for index, (name, records) in enumerate(self.sets.items())
        )

    def predictions(self) -> pd.DataFrame:
        return pd.DataFrame({**asdict(r), "choices": " | ".join(r.choices)} for r in self.records)

    def metrics(self, in_domain: bool = True) -> dict[str, float]:
        """Without `in_domain`, the first set counts as out of domain too."""
        table = self.table()
        metrics = {"eval/id_accuracy": table.accuracy[0]} if in_domain else {}
        if len(outside := table.accuracy[int(in_domain) :]):
            metrics["eval/ood_accuracy"] = outside.mean()
        for row in table.itertuples():
            metrics[f"eval/{row.set}/accuracy"] = row.accuracy
            metrics[f"eval/{row.set}/unparsed"] = row.unparsed
        return {name: float(value) for name, value in metrics.items()}

    def save(self, folder: Path) -> None:
        sets: list[dict[Any, Any]] = self.table().to_dict("records")
        about = {"model": self.model, "tuned_parameters": self.tuned_parameters}
        write_stored(
            folder / "results.json", {**about, "accuracy": sets[0]["accuracy"], "sets": sets}
        )
        lines = (json.dumps(asdict(record), ensure_ascii=False) + "\n" for record in self.records)
        (folder / "predictions.jsonl").write_text("".join(lines), encoding="utf-8")

    @classmethod
    def load(cls, folder: str | Path) -> "Evaluation":
        with read_stored(Path(folder, "results.json"), "analyze evaluate") as results:
            records = [
                Record(**row) for row in read_rows(Path(folder, "predictions.jsonl")).values()
            ]
            if len(records) != sum(row["questions"] for row in results["sets"]):
                raise InputError(f"{folder}/predictions.jsonl is cut short. Evaluate again.")
            return cls(records, results["model"], results["tuned_parameters"])


def load_evaluations(folders: Sequence[str | Path]) -> dict[str, Evaluation]:
    """By each folder's name, or by its whole path where names repeat."""
    names = [Path(folder).resolve().name for folder in folders]
    labels = names if len(set(names)) == len(names) else map(str, folders)
    return dict(zip(labels, map(Evaluation.load, folders), strict=True))
