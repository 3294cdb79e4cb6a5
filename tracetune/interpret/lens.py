"""The logit lens: what each layer holds and adds, read as probabilities of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from tracetune import ranks
from tracetune.engine.branch import Branch, Site, SiteKind
from tracetune.engine.engine import Engine
from tracetune.interpret.cases import Case, Cases
from tracetune.interpret.patching import knock_out_mlps
from tracetune.interpret.scores import Scores, standard_error
from tracetune.model.model import Model
from tracetune.model.tokens import Prediction
from tracetune.progress import track

COMPONENTS: dict[str, SiteKind] = {
    "residual": "resid_post",
    "attention": "attn_out",
    "mlp": "mlp_out",
}
_TOKENS = {"object": ("predicted", "candidates"), "answer": ("true", "false")}


@dataclass(frozen=True, eq=False)
class Curves:
    """By position, the probability of each case's target, and the mean of its rivals'."""

    at: dict[str, Float[np.ndarray, "case component layer 2"]]

    def preference(self, component: str = "mlp") -> Float[np.ndarray, "case layer"]:
        """The object's probability minus the candidates', in what a component holds or adds."""
        values = self.at["object"][:, list(COMPONENTS).index(component)]
        return values[..., 0] - values[..., 1]

    def table(self) -> pd.DataFrame:
        tables = []
        for position, values in self.at.items():
            places = product([position], COMPONENTS, range(values.shape[2]), _TOKENS[position])
            table = pd.DataFrame(places, columns=["position", "component", "layer", "token"])
            table["probability"] = values.mean(0).ravel()
            table["stderr"] = standard_error(values).ravel()
            tables.append(table)
        return pd.concat(tables, ignore_index=True)


@dataclass(frozen=True)
class MlpRanking:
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

    def of_cases(self, cases: np.ndarray) -> "MlpRanking":
        return MlpRanking(self.preference.of_cases(cases), self.knockout.of_cases(cases))

    def save(self, folder: Path) -> None:
        self.preference.save(folder, "preference")
        self.knockout.save(folder, "knockout")

    @classmethod
    def load(cls, folder: str | Path) -> "MlpRanking":
        return cls(Scores.load(folder, "preference"), Scores.load(folder, "knockout"))


def lens_curves(model: Model, cases: Cases | Sequence[Case]) -> Curves:
    """Project each component through the model's own final norm, unembedding and soft-cap."""
    if isinstance(cases, Cases):
        model.require_same(cases.model, "These cases")
        cases = cases.cases
    layers = model.anatomy.layers
    sites = [Site(kind, layer) for kind in COMPONENTS.values() for layer in range(layers)]

    @torch.no_grad()
    def read(share: Sequence[tuple[str, Prediction]]) -> list[np.ndarray]:
        readings = Engine(model).stream((Branch(p.tokens) for _, p in share), sites)
        curves = []
        for _, prediction in track(share, "Reading the lens", len(share)):
            stacked = torch.cat([reading.to(model.device) for reading in next(readings)])
            probabilities = model.logits(stacked).softmax(-1)
            target = probabilities[:, prediction.target]
            rivals = probabilities[:, list(prediction.rivals)].mean(-1)
            curves.append(
                torch.stack([target, rivals], -1).view(-1, layers, 2).double().cpu().numpy()
            )
        return curves

    # A case's two positions are neighbours here, so that they share a pass and their rows.
    wanted = [(name, found) for case in cases for name in _TOKENS if (found := getattr(case, name))]
    values, names = np.stack(ranks.spread(read, wanted)), np.array([name for name, _ in wanted])
    return Curves({name: values[names == name] for name in _TOKENS if name in names})


def rank_mlps(model: Model, cases: Cases, curves: Curves | None = None) -> MlpRanking:
    """Score each MLP by its lens preference and by its knockout effect."""
    preference = (curves or lens_curves(model, cases)).preference()
    return MlpRanking(
        Scores(preference, model.identity, cases.origin), knock_out_mlps(model, cases)
    )
