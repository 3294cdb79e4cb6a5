"""Trace an answer back to the question, through the heads that carry it."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

import tracetune as tt
from tracetune.sae.settings import SaeSettings
from tracetune.settings import PATH, AssistantSettings, QuestionSettings, TraceOptions


@dataclass(frozen=True, kw_only=True)
class Settings(TraceOptions, SaeSettings, AssistantSettings, QuestionSettings):
    prompt: str | None = None
    """One question or text to trace, in place of --data."""
    style: Literal["auto", "question", "text"] = "auto"
    """Ask it after worked examples, or run it as written. `auto` asks if it ends in ?."""
    choices: tuple[str, ...] = ()
    """The options of a multiple-choice prompt."""
    reply: str | None = None
    """Trace this reply to the prompt, in place of the model's own."""
    data: Annotated[str, PATH] = ""
    """Questions to trace, so as to count the hops between kinds of position."""
    sae: Annotated[str, PATH] = ""
    """Show this SAE's active features at each hop: its folder, or sae-lens's RELEASE:ID."""
    shown: int = 5
    """How many traces the page draws. trace.json has them all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.prompt) == bool(self.data):
            raise tt.InputError("Give either a --prompt or --data.")


def main(settings: Settings) -> None:
    with tt.open_run("analyze backtrace", settings) as run:
        questions = settings.load_marked_questions() if settings.data else None
        sae = settings.read_sae() if settings.sae else None
        model = settings.load_model(questions, sae)
        tracer = tt.Tracer(model, settings, settings.load_assistant(), sae)
        if questions:
            traces = tracer.questions(questions, settings.max_new_tokens)
            run.note(
                *questions.notes,
                f"{len(traces)} of {len(questions.examples)} replies state an answer.",
            )
        else:
            traces = [trace_prompt(tracer, settings)]

        run.save(partial(tt.save_traces, traces))
        run.traces(traces[: settings.shown])
        reached = sum(trace.reaches_question for trace in traces)
        run.summary({"backtrace/traces": len(traces), "backtrace/reach_question": reached})
        if questions:
            hops = tt.count_hops(traces)
            run.note(f"{reached} of {len(traces)} traces reach the question.")
            run.figure("hops", tt.figures.hops(hops))
            run.table("hops", hops, "The commonest hops")
        else:
            run.table("hops", traces[0].table(), "Hops", rows=settings.max_hops)


def trace_prompt(tracer: "tt.Tracer", settings: Settings) -> "tt.Trace":
    prompt = settings.prompt or ""
    looks_asked = settings.choices or prompt.strip().endswith("?")
    if settings.style == "text" or (settings.style == "auto" and not looks_asked):
        return tracer.text(prompt, settings.reply)
    example = tt.with_spans(tt.as_example(prompt, settings.choices), settings.spans)
    shots = tt.load_shots(example.kind, settings.shots_file)[: settings.shots]
    return tracer.question(example, settings.reply, shots, settings.max_new_tokens)


if __name__ == "__main__":
    tt.launch(__name__)
