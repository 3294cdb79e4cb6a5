"""Find out whether tracing helps: SSFT against full tuning, LoRA and random masks, over seeds."""

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from statistics import fmean
from typing import Annotated, Literal

import tracetune as tt
from tracetune.errors import UpToDate
from tracetune.progress import say
from tracetune.settings import DEFAULT_RATES, PATH, POSITIVE, DataSettings, Method, Recipe, Work

Arm = Literal["sft", "lora", "ssft", "random"]


@dataclass(frozen=True, kw_only=True)
class Shared(Recipe, DataSettings):
    mask: Annotated[str, PATH]
    """The mask.json that `analyze mask` wrote."""
    validation: Annotated[float, POSITIVE] = 0.15
    """The share of the training questions that is held out to choose learning rates on."""
    train_limit: Annotated[int | None, POSITIVE] = None
    """Use only so many training questions. --limit is for the test sets."""
    drift_text: Annotated[str | None, PATH] = None
    """A text file to measure drift on. By default, a few built-in paragraphs."""

    def work(self) -> list[Work]:
        return ["training", "generation", "analysis"]


@dataclass(frozen=True, kw_only=True)
class Settings(Shared):
    methods: tuple[Arm, ...] = ("sft", "lora", "ssft", "random")
    """`random` is SSFT on a random mask from the same layers, drawn anew for each seed."""
    rates: tuple[float, ...] = (1.0, 4.0, 16.0)
    """The multiples of each method's default rate, or of --lr, to try on the first seed."""
    seeds: Annotated[int, POSITIVE] = 3
    """How many seeds to train each method on, from --seed up."""


@dataclass(frozen=True, kw_only=True)
class Trial(Shared):
    arm: Arm | Literal["base"] = "base"
    """What is tuned."""


def main(settings: Settings) -> None:
    if not settings.methods or min(settings.rates, default=0) <= 0:
        raise tt.InputError("Give one or more --methods, and --rates above 0.")
    with tt.open_run("train study", settings) as run:
        sets = [settings.load_questions("test"), *settings.load_ood()]
        common = {field.name: getattr(settings, field.name) for field in fields(Shared)}
        shared = replace(Trial(**common), group=run.group, overwrite=False)

        def measured(arm: Arm | Literal["base"], seed: int, rate: float = 1) -> "tt.Measures":
            method: Method = arm if arm == "sft" or arm == "lora" else "ssft"
            lr = rate * (settings.lr or DEFAULT_RATES[method])
            name = arm if arm == "base" else f"{arm}-lr{lr:g}-seed{seed}"
            out = str(run.out / "trials" / name)
            trial = replace(shared, drift_penalty=0.0) if arm == "sft" else shared
            trial = replace(trial, arm=arm, method=method, lr=lr, seed=seed, out=out)
            with tt.as_parts(), suppress(UpToDate):
                run_trial(trial)
            return tt.Measures.load(out)

        def validation_loss(measures: "tt.Measures") -> float:
            (losses,) = measures.values["validation loss"].values()
            return fmean(losses)

        base, results = measured("base", settings.seed), dict[str, list[tt.Measures]]()
        for arm in settings.methods:
            losses = {
                rate: validation_loss(measured(arm, settings.seed, rate)) for rate in settings.rates
            }
            best = min(losses, key=losses.__getitem__)
            tried = ", ".join(f"{loss:.3f} at {rate:g}×" for rate, loss in losses.items())
            run.note(f"{arm}: the validation loss is {tried}, so it trains at {best:g}× its rate.")
            results[arm] = [measured(arm, settings.seed + n, best) for n in range(settings.seeds)]

        study = tt.summarise(base, results, sets)
        title = (
            "Mean over seeds, and change from the base model with a 95% interval (* = at chance)"
        )
        run.table("overview", study.wide(), title)
        run.table("study", study.table)
        if len(study.leads):
            run.table("overview_leads", study.wide_leads(), "SSFT minus each other method")
            run.table("leads", study.leads)
        run.figure("gains", study.figure())
        run.summary(study.metrics())


def run_trial(trial: Trial) -> None:
    """A run of its own, so that a study that is started again skips it, or resumes it."""
    with tt.open_run("train study", trial) as run:
        say(f"Trial {run.out.name}")
        questions = replace(trial, limit=trial.train_limit).load_questions("train")
        taught, validation = tt.split_off(questions, trial.validation)
        sets, mask = [trial.load_questions("test"), *trial.load_ood()], tt.Mask.load(trial.mask)
        model = trial.load_model(*sets, mask)
        drift = tt.Drift(model, trial.drift_text)
        if trial.arm != "base":
            mask = tt.random_mask(model, mask, trial.seed) if trial.arm == "random" else mask
            trainer = tt.Trainer(model, taught, mask, trial, checkpoints=run.checkpoints)
            trainer.resume()
            for metrics in trainer.steps():
                run.log(metrics)

        measures = tt.measure_model(model, sets, validation, drift, trial.max_new_tokens)
        run.save(measures.save)
        run.summary(measures.means())


if __name__ == "__main__":
    tt.launch(__name__)
