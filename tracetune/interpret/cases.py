"""Cases: the predictions under study, as tokens, each with a counterfactual."""

import hashlib
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from tracetune.data.example import POSITIONS
from tracetune.errors import InputError
from tracetune.model.model import Identity, Model
from tracetune.model.tokens import Prediction, Tokens, decode
from tracetune.stored import read_stored, write_stored

OBJECT_POSITIONS = POSITIONS[:4]


@dataclass(frozen=True)
class Case:
    text: str
    """The question and the reply up to the object, without the worked examples."""
    rule: str
    """How the object was found."""
    object: Prediction
    counterfactual: Tokens = ()
    answer: Prediction | None = None
    """Where the reply gives its answer: the true one against the false ones."""
    positions: dict[str, int] = field(default_factory=dict)
    """The other key positions that were found, as indexes of tokens."""
    key: str = ""
    """A digest of the question or prompt, by which to tell what a ranking has seen."""

    def at(self, position: str) -> Prediction | None:
        """What the lens tracks there: the object up to where it is said, and then the answer."""
        tracked = self.object if position in OBJECT_POSITIONS else self.answer
        if tracked is None or position in ("object", "answer"):
            return tracked
        index = self.positions.get(position, len(tracked.tokens))
        return (
            replace(tracked, tokens=tracked.tokens[: index + 1])
            if index < len(tracked.tokens)
            else None
        )


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


@dataclass(frozen=True)
class Cases:
    cases: list[Case]
    model: Identity
    origin: dict[str, Any]
    """The data and split that they came from."""
    unusable: dict[str, int] = field(default_factory=dict)
    """How many examples gave no case, by reason."""

    def __post_init__(self) -> None:
        if not self.cases:
            raise InputError(
                f"{self.describe()} Use more examples or a larger model, or give the data "
                "`subject` and `object` columns."
            )

    def describe(self) -> str:
        total = len(self.cases) + sum(self.unusable.values())
        rules = Counter(case.rule for case in self.cases)
        found = ", ".join(f"{count} by {rule}" for rule, count in rules.most_common())
        lost = "; ".join(f"{count} because {reason}" for reason, count in self.unusable.items())
        return (
            f"{len(self.cases)} of {total} examples are usable"
            + (f" (objects found: {found})." if found else ".")
            + (f" Not usable: {lost}." if lost else "")
        )

    def __len__(self) -> int:
        return len(self.cases)

    def coverage(self) -> pd.DataFrame:
        """The share of all examples, usable or not, in which each key position was found."""
        found = pd.DataFrame(
            {name: case.at(name) is not None for name in POSITIONS} for case in self.cases
        )
        counts = found.assign(all=found.all(axis=1)).sum()
        share = counts / (len(self) + sum(self.unusable.values()))
        return pd.DataFrame({"position": counts.index, "found": counts.array, "share": share.array})

    def require_fit(self, model: Model) -> None:
        model.require_same(self.model, "These cases")

    def require_counterfactuals(self) -> None:
        if not all(case.counterfactual for case in self.cases):
            raise InputError("These cases have no counterfactuals. Take them from `analyze heads`.")

    def metrics(self) -> dict[str, int]:
        return {"cases/usable": len(self.cases), "cases/unusable": sum(self.unusable.values())}

    def table(self, model: Model) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "text": case.text,
                "predicted": decode(model.tokenizer, [case.object.target]),
                "candidates": " | ".join(decode(model.tokenizer, [t]) for t in case.object.rivals),
                "rule": case.rule,
            }
            for case in self.cases
        )

    def save(self, folder: Path) -> None:
        write_stored(folder / "cases.json", asdict(self))

    @classmethod
    def load(cls, folder: str | Path) -> "Cases":
        def prediction(saved: dict[str, Any]) -> Prediction:
            return Prediction(tuple(saved["tokens"]), saved["target"], tuple(saved["rivals"]))

        with read_stored(Path(folder, "cases.json"), "analyze heads") as saved:
            cases = [
                Case(
                    case["text"],
                    case["rule"],
                    prediction(case["object"]),
                    tuple(case["counterfactual"]),
                    case["answer"] and prediction(case["answer"]),
                    case["positions"],
                    case["key"],
                )
                for case in saved["cases"]
            ]
            return cls(cases, Identity(**saved["model"]), saved["origin"], saved["unusable"])
