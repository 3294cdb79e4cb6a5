"""Read the SAE features that are active at a key position, and rank them for a concept."""

from dataclasses import dataclass
from typing import Annotated

import tracetune as tt
from tracetune.sae.settings import SaeSettings
from tracetune.settings import PATH, POSITIVE, AssistantSettings, CaseSettings, Position


@dataclass(frozen=True, kw_only=True)
class Settings(SaeSettings, AssistantSettings, CaseSettings):
    position: Position = "object"
    """The key position to read."""
    top: Annotated[int, POSITIVE] = 64
    """How many of the most active features to describe."""
    concept: str | None = None
    """Words to rank them for. By default, what the model predicts in each case."""
    text: Annotated[tuple[str, ...], PATH] = ()
    """Where to find top-activating texts, as the --data of `train sae`. By default, the cases."""
    tokens: Annotated[int, POSITIVE] = 20_000
    """How much of that text to search."""


def main(settings: Settings) -> None:
    with tt.open_run("analyze features", settings) as run:
        sae = settings.read_sae()
        if settings.text:
            tt.check_sources(settings.text)
        model, cases = settings.load_model_and_cases(run, sae, counterfactual=False)
        table = tt.read_features(
            model,
            sae,
            cases,
            settings.position,
            top=settings.top,
            concept=settings.concept,
            text=settings.text,
            tokens=settings.tokens,
            assistant=settings.load_assistant(),
        )

        about = settings.concept or "the prediction"
        run.table("features", table, f"The features most relevant to {about}")
        run.summary(
            {"features/active": len(table), "features/top_relevance": table.relevance.max()}
        )


if __name__ == "__main__":
    tt.launch(__name__)
