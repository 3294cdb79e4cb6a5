"""Read each layer through the logit lens, and rank the MLPs."""

from dataclasses import dataclass

import tracetune as tt
from tracetune.settings import CaseSettings


@dataclass(frozen=True, kw_only=True)
class Settings(CaseSettings):
    pass


def main(settings: Settings) -> None:
    with tt.open_run("analyze lens", settings) as run:
        model, cases = settings.load_model_and_cases(run)
        curves = tt.lens_curves(model, cases)
        mlps = tt.rank_mlps(model, cases, curves)

        run.save(mlps.save)
        for position in curves.at:
            run.figure(f"lens_{position}", tt.figures.lens(curves, position))
        run.figure("mlps", tt.figures.mlp_scores(mlps))
        run.table("curves", curves.table())
        run.table("mlps", mlps.table(), "The MLPs that most prefer the predicted object", rows=5)
        run.summary({"mlps/top_preference": float(mlps.preference.mean.max())})


if __name__ == "__main__":
    tt.launch(__file__)
