"""Back-tracing: from a token of a reply, hop by hop, to the question."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from tracetune import ranks
from tracetune.assistant import Assistant
from tracetune.data.example import Example, Questions
from tracetune.data.loading import load_shots
from tracetune.data.prompts import Prompter
from tracetune.engine.engine import Engine
from tracetune.errors import InputError
from tracetune.evaluation.answering import replies
from tracetune.interpret.hop import Goal, Hopper
from tracetune.interpret.objects import phrase
from tracetune.interpret.positions import AUXILIARIES, key_spans, token_kinds
from tracetune.interpret.trace import Hop, Link, Trace
from tracetune.model.model import Model
from tracetune.model.tokens import Passage, decode
from tracetune.progress import track
from tracetune.sae.dictionary import Dictionary
from tracetune.settings import MAX_NEW_TOKENS, TraceOptions


class Tracer:
    """Traces with one engine, so that worked examples are computed once for all hops."""

    def __init__(
        self,
        model: Model,
        options: TraceOptions | None = None,
        assistant: Assistant | None = None,
        sae: Dictionary | None = None,
    ) -> None:
        self.model, self.engine, self.sae = (
            model,
            Engine(model, dtype=model.precision.analysis),
            sae,
        )
        self.options, self.assistant = options or TraceOptions(), assistant
        if not (self.options.layer or 0) < model.anatomy.layers:
            raise InputError(
                f"--layer must be from 0 to {model.anatomy.layers - 1} for this model."
            )

    def text(self, prompt: str, reply: str | None = None) -> Trace:
        """Trace a text as written. The reply is by default the model's next token."""
        tokenizer = self.model.tokenizer
        if reply is None:
            with torch.no_grad():
                (logits,) = self.engine.next_logits(
                    [tokens := tuple(tokenizer(prompt)["input_ids"])]
                )
            whole = decode(tokenizer, [*tokens, int(logits.argmax())])
            reply = whole[len(decode(tokenizer, tokens)) :]
        passage = Passage.of(tokenizer, prompt + reply, (0, len(prompt)), len(prompt), True)
        asked = passage.token_at(len(prompt))
        kinds = ["question" if at < asked else "rationale" for at in range(len(passage.tokens))]
        return self._trace(passage, kinds, "", len(passage.tokens) - 1)

    def question(
        self,
        question: Example | str,
        reply: str | None = None,
        shots: Sequence[Example] | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> Trace:
        """Trace the answer to a question, which is asked after worked examples of its kind."""
        example = as_example(question) if isinstance(question, str) else question
        prompter = Prompter(self.model, load_shots(example.kind) if shots is None else shots)
        reply = reply or replies(self.engine, prompter, [example], max_new_tokens)[0]
        if not reply.strip():
            raise InputError(
                "The model's reply is empty, so there is nothing to trace. Give a --reply."
            )
        return self._answer(prompter, example, reply.strip())

    def questions(self, questions: Questions, max_new_tokens: int = MAX_NEW_TOKENS) -> list[Trace]:
        """A trace for each question whose reply states an answer."""
        prompter = Prompter(self.model, questions.shots)

        def work(examples: Sequence[Example]) -> list[Trace]:
            pairs = zip(
                examples, replies(self.engine, prompter, examples, max_new_tokens), strict=True
            )
            answered = [
                (e, reply)
                for e, reply in pairs
                if "answer" in key_spans(e, prompter.passage(e, reply))
            ]
            return [
                self._answer(prompter, *pair) for pair in track(answered, "Tracing", len(answered))
            ]

        return ranks.spread(work, questions.examples)

    def _answer(self, prompter: Prompter, example: Example, reply: str) -> Trace:
        passage = prompter.passage(example, reply)
        spans = key_spans(example, passage)
        subject = passage.text[slice(*spans["subject"])] if "subject" in spans else ""
        answer = passage.token_at(
            spans["answer"][0] if "answer" in spans else len(reply) + passage.reply
        )
        return self._trace(passage, token_kinds(example, passage), subject, answer)

    def _trace(self, passage: Passage, kinds: list[str], subject: str, answer: int) -> Trace:
        options, reply = self.options, passage.token_at(passage.reply)
        hopper = Hopper(
            self.engine,
            passage,
            subject,
            options.effect,
            options.heads,
            options.links,
            self.assistant,
            self.sae,
        )
        first, start = hopper.first, self._start(passage, answer)
        if start <= first:
            raise InputError("Nothing comes before the token to trace. Give a longer prompt.")
        carried = None if options.layer is None else passage.tokens[answer]
        waiting = {start: Goal(start, carried, options.layer)}
        hops: list[Hop] = []
        # Links only lead back, so taking the latest token first visits each one once.
        while waiting and len(hops) < options.max_hops:
            goal = waiting.pop(max(waiting))
            hop = hopper.hop(goal)
            hop = replace(hop, links=_by_word(hop, partial(_word_start, passage, reply), first))
            carried = passage.tokens[goal.token] if hop.layer is None else goal.carried
            for token in (first + link.token for link in hop.links):
                if token >= reply:
                    waiting.setdefault(token, Goal(token, carried))
            hops.append(hop)
        pieces = [passage.piece(index) for index in range(first, len(passage.tokens))]
        return Trace(pieces, kinds[first:], reply - first, hops)

    def _start(self, passage: Passage, answer: int) -> int:
        if not self.options.token:
            return answer
        mentions = list(phrase(self.options.token.strip()).finditer(passage.text, passage.question))
        if not mentions:
            raise InputError(
                f"--token {self.options.token!r} is not in {passage.text[passage.question :]!r}. "
                "Give a word of the question or the reply."
            )
        return passage.token_at(mentions[-1].start())


def as_example(question: str, choices: Sequence[str] = ()) -> Example:
    """A question whose answer is not known. Tracing needs only its kind."""
    yes_no = re.match(rf"(?:{AUXILIARIES})\b", question.strip().split(". ")[-1], re.IGNORECASE)
    return Example(question.strip(), "A" if choices else "yes" if yes_no else "?", tuple(choices))


def _word_start(passage: Passage, reply: int, token: int) -> int:
    """A word of the reply is decided at its first token, though heads may read its last."""
    while token > reply and (passage.piece(token - 1)[-1:] + passage.piece(token)[:1]).isalnum():
        token -= 1
    return token


def _by_word(hop: Hop, word_start: Callable[[int], int], first: int) -> list[Link]:
    weights: dict[int, float] = {}
    for link in hop.links:
        token = word_start(first + link.token) - first
        weights[token] = weights.get(token, 0) + link.weight
    return [Link(token, weight) for token, weight in weights.items()]
