"""Verify a ranking: remove its top heads and its MLP on unseen examples, against random sets."""

from dataclasses import dataclass, replace
from typing import Annotated

import tracetune as tt
from tracetune.settings import PATH, POSITIVE, Ablation, CaseSettings, Split


@dataclass(frozen=True, kw_only=True)
class Settings(CaseSettings):
    mask: Annotated[str | None, PATH] = None
    """The mask to verify. Without one, half of the cases choose it and the other half test it."""
    split: Split = "test"
    """The split to test on. Examples that the mask was chosen on are left out."""
    heads: Annotated[int, POSITIVE] = 10
    """How many of the top heads to remove."""
    ablation: Ablation = "resample"
    """Put in a part's output on the counterfactual, its mean over the cases, or zero."""
    random_sets: Annotated[int, POSITIVE] = 5
    """How many random sets to compare with."""


def main(settings: Settings) -> None:
    with tt.open_run("analyze knockout", settings) as run:
        mask = tt.Mask.load(settings.mask) if settings.mask else None
        model, cases = settings.load_model_and_cases(run, mask)
        if mask is None:
            half = replace(cases, cases=cases.cases[::2], origin={"data": cases.origin["data"]})
            ranked = tt.rank_heads(model, half), tt.rank_mlps(model, half)
            mask = tt.choose_mask(model, *ranked, heads=settings.heads)
        result = tt.knock_out(
            model,
            cases,
            mask,
            settings.heads,
            settings.ablation,
            settings.random_sets,
            settings.seed,
        )

        tested = replace(mask, heads=mask.heads[: settings.heads])
        run.note(f"Removed {tested}, on {len(tt.unseen(cases, mask))} cases new to the ranking.")
        run.figure("knockout", result.figure())
        run.table("knockout", result.table)
        run.table("overview", result.overview(), "Share of the object's probability lost")
        run.summary(result.metrics())


if __name__ == "__main__":
    tt.launch(__name__)
