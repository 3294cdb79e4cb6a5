"""A task's prompts as tokens, and which answer the model gives to each."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from tracetune import ranks
from tracetune.cyclic.settings import CycleOptions
from tracetune.cyclic.tasks import Task
from tracetune.data.prompts import Prompter
from tracetune.engine.branch import Branch, Edit, Prompt, Site
from tracetune.engine.decoding import generate
from tracetune.engine.engine import Engine
from tracetune.errors import InputError
from tracetune.model.model import Model
from tracetune.model.tokens import Passage, Tokens, decode, shared_length

POSITIONS = ("input", "offset", "last")
_FEWEST = 20


@dataclass(frozen=True)
class Problem:
    input: int
    offset: int
    tokens: Tokens
    positions: tuple[int, int, int]
    """The last token of the input, of the offset, and of the prompt."""

    @property
    def sum(self) -> int:
        return self.input + self.offset

    def edited(self, *edits: Edit) -> Prompt:
        return Prompt(self.tokens, edits)


@dataclass(frozen=True, eq=False)
class Problems:
    engine: Engine
    task: Task
    answers: dict[int, Tokens]
    """By number, without the tokens that all of them start or end with."""
    all: list[Problem]
    correct: list[Problem]

    def describe(self) -> str:
        right, asked = len(self.correct), len(self.all)
        return (
            f"{self.task.name}: the model answers {right} of {asked} prompts ({right / asked:.0%})."
        )

    def said(self, prompts: Sequence[Prompt]) -> list[int | None]:
        """The answer whose every token wins, if there is one. Nothing may run on from a number."""
        text = partial(decode, self.engine.model.tokenizer)
        numbers = {tokens: number for number, tokens in self.answers.items()}
        names = [text(tokens) for tokens in numbers]
        open_ended = {
            tokens
            for tokens, name in zip(numbers, names, strict=True)
            if name[-1].isdigit() or sum(other.startswith(name) for other in names) > 1
        }
        unfinished = open_ended | {tokens[:end] for tokens in numbers for end in range(len(tokens))}

        def number(reply: Tokens) -> int | None:
            if reply in numbers:
                return numbers[reply]
            runs_on = text(reply)[len(text(reply[:-1])) :][:1].isalnum()
            return None if runs_on else numbers.get(reply[:-1])

        longest = max(map(len, unfinished)) + 1
        ended = generate(self.engine, prompts, longest, lambda _, r: tuple(r) not in unfinished)
        replies = dict(ended)
        found = {reply: number(reply) for reply in set(replies.values())}
        return [found[replies[index]] for index in range(len(prompts))]

    def solved(self, problems: Sequence[Problem], *edits: Sequence[Edit]) -> list[bool]:
        """Each of `edits` has an edit for every problem."""
        prompts = [problem.edited(*own) for problem, *own in zip(problems, *edits, strict=True)]
        said = ranks.spread(self.said, prompts)
        return [answer == self.task.wrap(p.sum) for p, answer in zip(problems, said, strict=True)]

    @torch.no_grad()
    def probabilities(self, prompts: Sequence[Prompt]) -> Float[Tensor, "prompt answer"]:
        """Of each answer's tokens, one after another, in the order of `answers`."""
        answers = list(self.answers.values())
        stems = sorted({answer[:end] for answer in answers for end in range(len(answer))})
        steps = [
            (stems.index(a[:at]), a[at], i) for i, a in enumerate(answers) for at in range(len(a))
        ]
        stem, token, owner = torch.tensor(steps).T
        finals = self.engine.stream(p.continued(start) for p in prompts for start in stems)
        totals = torch.zeros(len(prompts), len(answers))
        for part in totals.split(max(1, 256 // len(stems))):
            rows = torch.cat([next(finals)[0] for _ in range(len(part) * len(stems))])
            table = self.engine.model.logits(rows).log_softmax(-1).unflatten(0, (len(part), -1))
            part.index_add_(1, owner, table[:, stem, token].cpu())
        return totals.exp()

    @torch.no_grad()
    def read(
        self, problems: Sequence[Problem], sites: Sequence[Site], last_only: bool = False
    ) -> Float[Tensor, "problem site position width"]:
        branches = (Branch(p.tokens, read=(-1,) if last_only else p.positions) for p in problems)
        rows = self.engine.stream(branches, sites)
        return torch.stack([torch.stack([site.cpu() for site in own]) for own in rows])


def written(
    model: Model, task: Task, pairs: Sequence[tuple[int, int]], options: CycleOptions
) -> Iterator[tuple[Passage, dict[str, int], str]]:
    """Each prompt, where its input and offset end, and what comes between it and its answer."""
    chat = options.style == "chat" or (options.style == "auto" and model.tokenizer.chat_template)
    if chat and not model.tokenizer.chat_template:
        raise InputError(f"{model.identity.name} has no chat template. Use --style plain.")
    prompter = Prompter(model)
    for x, offset in pairs:
        question, ends = task.ask(x, offset, options.offsets == "words")
        if chat:
            text, gap = prompter.render([{"role": "user", "content": question}], True), prompter.gap
        else:
            text, gap = (f"Q: {question}\nA:", " ") if task.cyclic else (question, "")
        start = text.rindex(question.strip()) - question.index(question.strip())
        span = start, start + len(question)
        passage = Passage.of(model.tokenizer, text, span, len(text), not chat)
        yield passage, {name: start + end for name, end in ends.items()}, gap


def pose(
    model: Model,
    task: Task,
    options: CycleOptions | None = None,
    pairs: Sequence[tuple[int, int]] | None = None,
) -> Problems:
    """Score each prompt once: those of `pairs`, or of the task, or a sample of the `limit`."""
    options = options or CycleOptions()
    if pairs is None:
        pairs = task.pairs()
        pairs = sorted(random.Random(options.seed).sample(pairs, min(options.limit, len(pairs))))
    texts = list(written(model, task, pairs, options))

    def answer_tokens(text: tuple[Passage, dict[str, int], str], total: int) -> Tokens:
        passage, _, gap = text
        whole = passage.text + gap + task.answer(total)
        tokens = model.tokenizer(whole, add_special_tokens=passage.add_special_tokens).input_ids
        if tuple(tokens[: len(passage.tokens)]) != passage.tokens:
            raise InputError(
                f"The answer joins the prompt's last token in {whole[-40:]!r}. Reword it."
            )
        return tuple(tokens[len(passage.tokens) :])

    answers = {number: answer_tokens(texts[0], number) for number in task.answers}
    if len(set(answers.values())) < len(answers):
        raise InputError(f"This tokenizer cannot tell the {task.name} apart. Use another model.")
    spare = min(map(len, answers.values())) - 1
    lead = min(shared_length(*answers.values()), spare)
    tail = min(shared_length(*(tokens[::-1] for tokens in answers.values())), spare - lead)
    problems = []
    for (x, offset), (passage, ends, _) in zip(pairs, texts, strict=True):
        tokens = passage.tokens + next(iter(answers.values()))[:lead]
        first, second = (passage.token_at(ends[name] - 1) for name in POSITIONS[:2])
        problems.append(Problem(x, offset, tokens, (first, second, len(tokens) - 1)))
    kept = {number: tokens[lead : len(tokens) - tail] for number, tokens in answers.items()}
    posed = Problems(Engine(model, dtype=model.precision.analysis), task, kept, problems, [])
    right = posed.solved(problems)
    return replace(posed, correct=[p for p, ok in zip(problems, right, strict=True) if ok])


def pose_for_study(model: Model, task: Task, options: CycleOptions | None = None) -> Problems:
    """`pose`, refusing a model that answers too few for its answers to be more than luck."""
    problems, least = pose(model, task, options), (options or CycleOptions()).min_accuracy
    if len(problems.correct) < max(_FEWEST, least * len(problems.all)):
        raise InputError(
            f"{problems.describe()} A study needs {_FEWEST} prompts and {least:.0%}. Try a larger "
            "model, another --style or --offsets, or `tracetune run cyclic-demo`."
        )
    return problems
