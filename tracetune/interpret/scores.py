"""A score for each case and component, kept whole so that its uncertainty can be measured."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from scipy import stats

import tracetune as tt
from tracetune.model.model import Identity
from tracetune.report.notebook import Pictured
from tracetune.stored import read_stored, write_stored


def standard_error(values: Float[np.ndarray, "case *rest"]) -> Float[np.ndarray, "*rest"]:
    """Of the mean over cases. It is NaN for a single case."""
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan)
    return values.std(0, ddof=1) / np.sqrt(len(values))


@dataclass(frozen=True, eq=False)
class Scores(Pictured):
    values: Float[np.ndarray, "case layer *head"]
    model: Identity
    origin: dict[str, Any]
    """The data, and how the scores were measured."""
    seen: tuple[str, ...] = ()
    """The keys of the cases."""

    def __len__(self) -> int:
        return len(self.values)

    @property
    def mean(self) -> np.ndarray:
        return self.values.mean(0)

    @property
    def stderr(self) -> np.ndarray:
        return standard_error(self.values)

    @property
    def above_zero(self) -> np.ndarray:
        """Whether the 95% interval of the mean lies wholly above zero."""
        return self.mean > stats.t.ppf(0.975, len(self) - 1) * self.stderr

    def of_cases(self, cases: np.ndarray) -> "Scores":
        return replace(self, values=self.values[cases])

    def table(self) -> pd.DataFrame:
        """A row for each component, highest score first."""
        places = np.indices(self.mean.shape).reshape(self.mean.ndim, -1)
        table = pd.DataFrame(dict(zip(("layer", "head"), places, strict=False)))
        table["score"], table["stderr"] = self.mean.ravel(), self.stderr.ravel()
        return table.sort_values("score", ascending=False, kind="stable", ignore_index=True)

    def figure(self) -> go.Figure:
        return tt.figures.heat_map(self)

    def save(self, folder: Path, name: str = "scores") -> None:
        content = {
            "model": asdict(self.model),
            "origin": self.origin,
            "seen": self.seen,
            "values": self.values.tolist(),
        }
        write_stored(folder / f"{name}.json", content)

    @classmethod
    def load(cls, folder: str | Path, name: str = "scores") -> "Scores":
        writer = "analyze heads" if name == "scores" else "analyze lens"
        with read_stored(Path(folder, f"{name}.json"), writer) as saved:
            values, model = np.array(saved["values"], float), Identity(**saved["model"])
            return cls(values, model, saved["origin"], tuple(saved["seen"]))
