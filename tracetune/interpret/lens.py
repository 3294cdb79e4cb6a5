"""The logit lens: what each layer holds and adds, read as probabilities of tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

import tracetune as tt
from tracetune import ranks
from tracetune.data.example import POSITIONS
from tracetune.engine.branch import Branch, Site, SiteKind
from tracetune.engine.engine import Engine
from tracetune.interpret.cases import OBJECT_POSITIONS, Case, Cases
from tracetune.interpret.patching import knock_out_mlps
from tracetune.interpret.scores import Scores, standard_error
from tracetune.model.model import Model
from tracetune.model.tokens import Prediction
from tracetune.progress import track
from tracetune.report.notebook import Pictured

COMPONENTS: dict[str, SiteKind] = {
    "residual": "resid_post",
    "attention": "attn_out",
    "mlp": "mlp_out",
}
_SAMPLE_SIZES = (10, 25, 50, 100, 250, 500, 1000)
_RESAMPLES = 100


@dataclass(frozen=True, eq=False)
class Curves(Pictured):
    """By position, the probability of each case's target, and the mean of its rivals'."""

    at: dict[str, Float[np.ndarray, "case component layer 2"]]

    def preference(self, component: str = "mlp") -> Float[np.ndarray, "case layer"]:
        """The object's probability minus the candidates', in what a component holds or adds."""
        values = self.at["object"][:, list(COMPONENTS).index(component)]
        return values[..., 0] - values[..., 1]

    def table(self) -> pd.DataFrame:
        tables = []
        for position, values in self.at.items():
            tokens = (
                ("predicted", "candidates") if position in OBJECT_POSITIONS else ("true", "false")
            )
            places = product([position], COMPONENTS, range(values.shape[2]), tokens)
            table = pd.DataFrame(places, columns=["position", "component", "layer", "token"])
            table["probability"] = values.mean(0).ravel()
            table["stderr"] = standard_error(values).ravel()
            tables.append(table)
        return pd.concat(tables, ignore_index=True)

    def stability(self, seed: int = 0) -> pd.DataFrame:
        """How well resamples of each size give the target's curve: its shape, and its peak."""
        draw, rows = np.random.default_rng(seed), []
        for (position, values), (index, component) in product(
            self.at.items(), enumerate(COMPONENTS)
        ):
            curves = values[:, index, :, 0]
            whole = curves.mean(0)
            for size in [*(size for size in _SAMPLE_SIZES if size < len(curves)), len(curves)]:
                means = curves[draw.integers(len(curves), size=(_RESAMPLES, size))].mean(1)
                correlation = np.corrcoef(whole, means)[0, 1:]
                same_peak = np.mean(means.argmax(1) == whole.argmax())
                rows.append(
                    (position, component, size, *np.quantile(correlation, [0.5, 0.05]), same_peak)
                )
        columns = ["position", "component", "cases", "correlation", "correlation_low", "same_peak"]
        return pd.DataFrame(rows, columns=columns)

    def figure(self, position: str = "object") -> go.Figure:
        return tt.figures.lens(self, position)


@dataclass(frozen=True)
class MlpRanking(Pictured):
    preference: Scores
    knockout: Scores

    def __len__(self) -> int:
        return len(self.knockout)

    def table(self) -> pd.DataFrame:
        """A row for each MLP, highest lens preference first."""
        table = self.preference.table()
        table["knockout"] = self.knockout.mean[table.layer]
        table["knockout_stderr"] = self.knockout.stderr[table.layer]
        table["knockout_passes"] = self.knockout.above_zero[table.layer]
        return table

    def figure(self) -> go.Figure:
        return tt.figures.mlp_scores(self)

    def of_cases(self, cases: np.ndarray) -> "MlpRanking":
        return MlpRanking(self.preference.of_cases(cases), self.knockout.of_cases(cases))

    def save(self, folder: Path) -> None:
        self.preference.save(folder, "preference")
        self.knockout.save(folder, "knockout")

    @classmethod
    def load(cls, folder: str | Path) -> "MlpRanking":
        return cls(Scores.load(folder, "preference"), Scores.load(folder, "knockout"))


def lens_curves(
    model: Model, cases: Cases | Sequence[Case], positions: Sequence[str] = POSITIONS
) -> Curves:
    """Project each component through the model's own final norm, unembedding and soft-cap."""
    if isinstance(cases, Cases):
        cases.require_fit(model)
        cases = cases.cases

    def read(share: Sequence[tuple[str, Prediction]]) -> list[np.ndarray]:
        found = read_lens(model, [prediction for _, prediction in share])
        return [curve for _, curve in track(found, "Reading the lens", len(share))]

    # A case's positions are neighbours here, so that they share a pass and their rows.
    wanted = [(name, found) for case in cases for name in positions if (found := case.at(name))]
    values, names = np.stack(ranks.spread(read, wanted)), np.array([name for name, _ in wanted])
    return Curves({name: values[names == name] for name in positions if name in names})


@torch.no_grad()
def read_lens(
    model: Model, predictions: Sequence[Prediction]
) -> Iterator[tuple[Sequence[Float[Tensor, "1 width"]], Float[np.ndarray, "component layer 2"]]]:
    """For each prediction, its residual stream after each layer, and its curves."""
    layers = model.anatomy.layers
    readings = Engine(model).stream((Branch(p.tokens) for p in predictions), lens_sites(model))
    # One array: small ones, kept between the logits, would stop their memory being reused.
    curves = np.empty((len(predictions), len(COMPONENTS), layers, 2))
    for prediction, reading, curve in zip(predictions, readings, curves, strict=True):
        curve[:] = project(model, reading, prediction)
        yield reading[:layers], curve


def lens_sites(model: Model) -> list[Site]:
    return [
        Site(kind, layer) for kind in COMPONENTS.values() for layer in range(model.anatomy.layers)
    ]


def project(
    model: Model, readings: Sequence[Float[Tensor, "1 width"]], prediction: Prediction
) -> Float[np.ndarray, "component layer 2"]:
    """From the readings at `lens_sites`: the target's probability, and the mean of its rivals'."""
    logits = model.logits(torch.cat([reading.to(model.device) for reading in readings]))
    # In place: a second vocabulary-wide array would cost as much as the softmax itself.
    weights = logits.sub_(logits.amax(-1, keepdim=True)).exp_()
    tracked = weights[:, [prediction.target, *prediction.rivals]] / weights.sum(-1, keepdim=True)
    curves = torch.stack([tracked[:, 0], tracked[:, 1:].mean(-1)], -1)
    return curves.view(len(COMPONENTS), -1, 2).cpu().double().numpy()


def rank_mlps(model: Model, cases: Cases, curves: Curves | None = None) -> MlpRanking:
    """Score each MLP by its lens preference and by its knockout effect."""
    preference = (curves or lens_curves(model, cases, ["object"])).preference()
    return MlpRanking(
        Scores(preference, model.identity, cases.origin), knock_out_mlps(model, cases)
    )
