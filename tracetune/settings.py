"""Settings that several commands share. Their docstrings become `--help`."""

import math
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_type_hints

import tracetune as tt
from tracetune.errors import InputError

if TYPE_CHECKING:
    from tracetune.data.example import Questions
    from tracetune.interpret.cases import Cases
    from tracetune.model.model import Input, Model

Effect = Literal["path", "direct", "total"]
Metric = Literal["topk", "logit-diff", "prob"]
Ablation = Literal["resample", "mean", "zero"]
Method = Literal["ssft", "sft", "lora"]
Dtype = Literal["auto", "float32", "bfloat16"]
Work = Literal["analysis", "generation", "training"]
Decay = Literal["constant", "linear", "cosine"]
Scoring = Literal["generate", "likelihood"]
Position = Literal["control", "subject", "question_end", "object", "adverb", "conclusion", "answer"]
Split = Literal["train", "test"]

MAX_NEW_TOKENS = 128
DEFAULT_RATES = {"ssft": 5e-5, "sft": 1e-5, "lora": 2e-4}

POSITIVE = "must be above zero"
INCIDENTAL = "may change without making a finished run stale or an unfinished one start again"
PATH = "may name a file or folder, whose content is then an input of the run"


@dataclass(frozen=True, kw_only=True)
class Checked:
    """No number may be negative or infinite."""

    def __post_init__(self) -> None:
        positive = self.marked(POSITIVE)
        for name, value in vars(self).items():
            if not isinstance(value, int | float):
                continue
            if not 0 <= value < math.inf or (value == 0 and name in positive):
                least = "above 0" if name in positive else "of 0 or more"
                raise InputError(f"--{name} is {value}. Give a number {least}.")

    def marked(self, mark: str) -> dict[str, Any]:
        hints = get_type_hints(type(self), include_extras=True)
        names = [field.name for field in fields(self) if mark in get_args(hints[field.name])]
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True, kw_only=True)
class Seeded(Checked):
    seed: int = 0
    """Seeds every random draw."""


@dataclass(frozen=True, kw_only=True)
class RunSettings(Seeded):
    out: Annotated[str | None, INCIDENTAL] = None
    """The folder for the results. By default, one in runs/ named after the command."""
    overwrite: Annotated[bool, INCIDENTAL] = False
    """Replace the run that is in that folder."""
    group: Annotated[str | None, INCIDENTAL] = None
    """The W&B group. By default, the one that runs in the same parent folder share."""


@dataclass(frozen=True, kw_only=True)
class ModelSettings(RunSettings):
    model: Annotated[str, PATH]
    """A Hugging Face causal language model: its Hub id or its folder."""
    adapter: Annotated[str | None, PATH] = None
    """A PEFT adapter's folder, such as the adapter/ that `train ssft` writes."""
    device: Annotated[str, INCIDENTAL] = "auto"
    """`auto`, a device such as `cpu` or `cuda:1`, or `spread` for one model over all GPUs."""
    dtype: Dtype = "auto"
    """`auto` analyses in float32, and trains and generates in bfloat16 where that is faster."""

    def work(self) -> list[Work]:
        """What the command does with the model. Its run records the precision of each."""
        return ["analysis"]

    def load_model(self, *inputs: "Input | None") -> "Model":
        return tt.load_model(
            self.model, self.adapter, device=self.device, dtype=self.dtype, inputs=inputs
        )


@dataclass(frozen=True, kw_only=True)
class DataSettings(ModelSettings):
    data: Annotated[str, PATH]
    """A question set's name, a publisher's folder, or a file."""
    test: Annotated[str | None, PATH] = None
    """The test questions that go with a --data file of training questions."""
    hold_out: float = 0.0
    """The share of a lone --data file to keep for testing. At 0 the whole file is used."""
    ood: Annotated[tuple[str, ...], PATH] = ()
    """Out-of-domain test sets. Their questions are kept out of analysis and training."""
    limit: Annotated[int | None, POSITIVE] = None
    """Use only the first so many examples of each set."""
    shots: int | None = None
    """How many worked examples go before each question. By default, all that the set has."""
    shots_file: Annotated[str | None, PATH] = None
    """Your own worked examples for --data: a file of questions with rationales."""
    max_new_tokens: Annotated[int, POSITIVE] = MAX_NEW_TOKENS
    """The longest reply."""

    def load_model(self, *inputs: "Questions | Input | None") -> "Model":
        reply = self.max_new_tokens
        asked = (tt.Asking(i, reply) if isinstance(i, tt.Questions) else i for i in inputs)
        return super().load_model(*asked)

    def load_questions(self, split: Split, rationales: str | None = None) -> "Questions":
        return tt.load_questions(
            self.data,
            split,
            test=self.test,
            hold_out=self.hold_out,
            avoid=[tt.load_questions(name) for name in self.ood],
            limit=self.limit,
            shots=self.shots,
            shots_file=self.shots_file,
            rationales=rationales,
        )

    def load_ood(self) -> list["Questions"]:
        return [tt.load_questions(name, limit=self.limit, shots=self.shots) for name in self.ood]


@dataclass(frozen=True, kw_only=True)
class QuestionSettings(DataSettings):
    split: Split = "train"
    """The split to analyse. A mask is only built from the training split."""
    spans: tuple[str, ...] = ()
    """Key positions to mark in every question or reply that has the text, each as name=text."""

    def load_marked_questions(self) -> "Questions":
        questions = self.load_questions(self.split)
        return replace(
            questions, examples=tuple(tt.with_spans(e, self.spans) for e in questions.examples)
        )


@dataclass(frozen=True, kw_only=True)
class CaseSettings(QuestionSettings):
    cases: Annotated[str | None, PATH] = None
    """The folder of an earlier analysis of this data, whose cases to use again."""

    def load_model_and_cases(
        self, run: "tt.Run", *inputs: "Input | None", counterfactual: bool = True
    ) -> tuple["Model", "Cases"]:
        """The data is read first, so that a mistake in it shows before any weights load."""
        if self.cases:
            cases = tt.Cases.load(self.cases)
            model = self.load_model(cases, *inputs)
        elif tt.holds_pairs(self.data):
            pairs, model = tt.load_pairs(self.data, self.limit), self.load_model(*inputs)
            cases = tt.pair_cases(model, pairs, self.data)
        else:
            questions = self.load_marked_questions()
            model = self.load_model(questions, *inputs)
            run.note(*questions.notes)
            cases = tt.question_cases(
                model,
                questions,
                max_new_tokens=self.max_new_tokens,
                seed=self.seed,
                counterfactual=counterfactual,
            )
        run.note(cases.describe())
        run.summary(cases.metrics())
        run.save(cases.save)
        return model, cases


@dataclass(frozen=True, kw_only=True)
class AssistantSettings(Checked):
    assistant_url: str | None = None
    """An OpenAI-compatible endpoint to send questions to. Its key is in TRACETUNE_ASSISTANT_KEY."""
    assistant_model: str | None = None
    """The model to ask there."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.assistant_url) != bool(self.assistant_model):
            raise InputError("An assistant needs both --assistant_url and --assistant_model.")
        if set("@?") & set(self.assistant_url or ""):
            raise InputError(
                "--assistant_url is logged, so it may hold no password or query. "
                "Put the key in TRACETUNE_ASSISTANT_KEY."
            )

    def load_assistant(self) -> "tt.Assistant | None":
        url, model = self.assistant_url, self.assistant_model
        return tt.Assistant(url, model) if url and model else None


@dataclass(frozen=True, kw_only=True)
class TraceOptions(Checked):
    """How to trace. The defaults are the paper's, where it gives them."""

    token: str | None = None
    """Start from the last mention of this word. By default, from the answer."""
    layer: int | None = None
    """In the first hop, trace the answer as the lens sees it at that word, after this layer."""
    effect: Effect = "path"
    """As in `analyze heads`."""
    heads: Annotated[int, POSITIVE] = 5
    """How many of the top heads to follow at each hop."""
    links: Annotated[int, POSITIVE] = 2
    """The most earlier tokens to follow them to."""
    max_hops: Annotated[int, POSITIVE] = 12
    """The most hops in one trace."""


@dataclass(frozen=True, kw_only=True)
class Schedule(Seeded):
    warmup_steps: int = 0
    """Steps over which the learning rate rises to its peak."""
    schedule: Decay = "constant"
    """How the learning rate falls after that."""
    checkpoint_every: Annotated[int, INCIDENTAL] = 50
    """Steps between checkpoints. At 0 there is one only on SIGTERM."""


@dataclass(frozen=True, kw_only=True)
class Recipe(Schedule):
    """How to train. The defaults are the paper's, where it gives them."""

    method: Method = "ssft"
    """Tune the mask's slices, every weight (`sft`), or a LoRA on every projection."""
    heads: int | None = None
    """Tune only the mask's first so many heads. 0 tunes its MLPs alone."""
    mlps: int | None = None
    """Tune only the mask's first so many MLPs. 0 tunes its heads alone."""
    freeze_kv: bool = False
    """Leave the keys and values of the chosen heads' groups frozen."""
    lora_rank: Annotated[int | None, POSITIVE] = None
    """By default, ranks that give the LoRA as many parameters as the mask."""
    epochs: Annotated[int, POSITIVE] = 2
    """Passes over the training questions."""
    batch_size: Annotated[int, POSITIVE] = 32
    """Questions in each step, over all processes."""
    micro_batch_size: Annotated[int | None, POSITIVE, INCIDENTAL] = None
    """Questions in each pass of one process. By default, as many as are estimated to fit."""
    lr: Annotated[float | None, POSITIVE] = None
    """AdamW's learning rate. By default 5e-5 for ssft, 1e-5 for sft and 2e-4 for lora."""
    weight_decay: float = 0.0
    """Under ssft and lora it shrinks the update, and under sft the weights."""
    drift_penalty: float = 0.0
    """The weight of the KL divergence from the untuned model, on text that it wrote itself."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    gradient_checkpointing: Annotated[bool, INCIDENTAL] = False
    """Run each block again in the backward pass, in place of storing its activations."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.drift_penalty and self.method == "sft":
            raise InputError("--drift_penalty is for ssft and lora. Drop it, or change --method.")
