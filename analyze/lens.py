"""Read each layer through the logit lens at the key positions, and rank the MLPs."""

from dataclasses import dataclass

import tracetune as tt
from tracetune.settings import CaseSettings


@dataclass(frozen=True, kw_only=True)
class Settings(CaseSettings):
    pass


def main(settings: Settings) -> None:
    with tt.open_run("analyze lens", settings) as run:
        model, cases = settings.load_model_and_cases(run, counterfactual=False)
        curves = tt.lens_curves(model, cases)
        mlps = tt.rank_mlps(model, cases, curves)
        stability = curves.stability(settings.seed)

        run.save(mlps.save)
        run.table("positions", cases.coverage(), "Key positions found")
        for position in curves.at:
            run.figure(f"lens_{position}", curves.figure(position))
        run.figure("mlps", mlps.figure())
        run.figure("stability", tt.figures.stability(stability))
        run.table("stability", stability)
        run.table("curves", curves.table())
        run.table("mlps", mlps.table(), "The MLPs that most prefer the predicted object", rows=5)
        run.summary({"mlps/top_preference": float(mlps.preference.mean.max())})


if __name__ == "__main__":
    tt.launch(__name__)
