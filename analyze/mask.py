"""Choose the heads and MLPs to tune, and a random mask of the same size as a control."""

from dataclasses import dataclass
from typing import Annotated

import tracetune as tt
from tracetune.settings import PATH, CaseSettings, Effect, Metric


@dataclass(frozen=True, kw_only=True)
class Settings(CaseSettings):
    data: Annotated[str, PATH] = ""
    """A question set's name, a publisher's folder, or a file. Not needed with both scores."""
    heads: int = 32
    """How many heads to choose."""
    mlps: int = 1
    """How many MLPs to choose."""
    head_scores: Annotated[str | None, PATH] = None
    """The folder that `analyze heads` wrote. Without it the heads are ranked here."""
    mlp_scores: Annotated[str | None, PATH] = None
    """The folder that `analyze lens` wrote. Without it the MLPs are ranked here."""
    effect: Effect = "path"
    """As in `analyze heads`, for heads that are ranked here."""
    metric: Metric = "topk"
    """As in `analyze heads`, for heads that are ranked here."""


def main(settings: Settings) -> None:
    with tt.open_run("analyze mask", settings) as run:
        heads = tt.Scores.load(settings.head_scores) if settings.head_scores else None
        mlps = tt.MlpRanking.load(settings.mlp_scores) if settings.mlp_scores else None
        if heads and mlps:
            model = settings.load_model()
        else:
            model, cases = settings.load_model_and_cases(run)
            heads = heads or tt.rank_heads(model, cases, settings.effect, settings.metric)
            mlps = mlps or tt.rank_mlps(model, cases)
        mask = tt.choose_mask(model, heads, mlps, settings.heads, settings.mlps, settings.seed)

        run.save(mask.save, "mask.json", artifact="mask")
        run.save(
            tt.random_mask(model, mask, settings.seed).save, "random_mask.json", artifact="mask"
        )
        run.note(
            f"The mask has {mask}: {mask.about['parameters']:,} parameters.", *mask.about["notes"]
        )
        run.summary({"mask/parameters": mask.about["parameters"]})
        for part, share in mask.about["split_half_agreement"].items():
            if share is not None:
                run.note(f"Two halves of the cases agree on {share:.0%} of their {part}.")
                run.summary({f"mask/{part}_agreement": share})


if __name__ == "__main__":
    tt.launch(__name__)
