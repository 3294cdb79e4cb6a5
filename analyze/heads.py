"""Rank every attention head by how much of the model's recall it carries."""

from dataclasses import dataclass

import tracetune as tt
from tracetune.settings import CaseSettings, Effect, Metric


@dataclass(frozen=True, kw_only=True)
class Settings(CaseSettings):
    effect: Effect = "path"
    """After a patched head, `path` freezes later heads, `direct` MLPs too, and `total` nothing."""
    metric: Metric = "topk"
    """The target's share of the clean top 10, its logit minus the foil's, or its probability."""
    layer: int | None = None
    """Read the metric through the lens after this layer, for what never reaches the logits."""


def main(settings: Settings) -> None:
    with tt.open_run("analyze heads", settings) as run:
        model, cases = settings.load_model_and_cases(run)
        scores = tt.rank_heads(model, cases, settings.effect, settings.metric, settings.layer)

        run.save(scores.save)
        run.figure("heads", scores.figure())
        run.table("heads", scores.table(), "The heads that matter most")
        run.table("cases", cases.table(model))
        run.summary({"heads/top_score": float(scores.mean.max())})


if __name__ == "__main__":
    tt.launch(__name__)
