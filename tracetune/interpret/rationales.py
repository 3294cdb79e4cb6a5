"""Cases from questions: the model reasons, and the object of its rationale is put under study."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tracetune import ranks
from tracetune.data.answers import parse_answer, reasoning, spoken, worked_reply
from tracetune.data.example import Example, Questions
from tracetune.data.prompts import Prompter
from tracetune.engine.engine import Engine
from tracetune.evaluation.answering import replies
from tracetune.interpret.cases import Case, Cases, digest
from tracetune.interpret.counterfactuals import Story, counterfactuals
from tracetune.interpret.objects import find_object, find_subject, is_content_word
from tracetune.interpret.positions import key_positions
from tracetune.model.model import Model
from tracetune.model.tokens import Prediction, Tokens, branch_point, decode, shared_length
from tracetune.settings import MAX_NEW_TOKENS

_CANDIDATES = 4
"""How many of the model's runners-up serve as candidates when an example names none."""


@dataclass(frozen=True)
class _Draft:
    case: Case
    story: Story


def question_cases(
    model: Model,
    questions: Questions,
    *,
    max_new_tokens: int = MAX_NEW_TOKENS,
    seed: int = 0,
    counterfactual: bool = True,
) -> Cases:
    """Generate rationales, find their objects, and keep those that a counterfactual changes."""
    # Generated in another precision, the replies would not be those of the model under analysis.
    engine, prompter = (
        Engine(model, dtype=model.precision.analysis),
        Prompter(model, questions.shots),
    )

    @torch.no_grad()
    def draft(examples: Sequence[Example]) -> list[_Draft | str]:
        texts = replies(engine, prompter, examples, max_new_tokens)
        return _with_candidates(
            engine, list(map(partial(_draft, prompter), examples, texts, strict=True)), True
        )

    outcomes = ranks.spread(draft, questions.examples)
    drafts = [outcome for outcome in outcomes if isinstance(outcome, _Draft)]
    unusable = Counter(outcome for outcome in outcomes if isinstance(outcome, str))

    origin = {"data": questions.name, "split": questions.split}
    if not counterfactual:
        return Cases([draft.case for draft in drafts], model.identity, origin, dict(unusable))
    donors = [draft.story.example for draft in drafts] + list(questions.shots)
    swap = partial(counterfactuals, engine, prompter, donors=donors, seed=seed)
    found = ranks.spread(swap, [draft.story for draft in drafts])
    cases = [replace(d.case, counterfactual=c) for d, c in zip(drafts, found, strict=True) if c]
    unusable["no swap changed the prediction"] = len(drafts) - len(cases)
    return Cases(cases, model.identity, origin, dict(+unusable))


@torch.no_grad()
def gold_cases(model: Model, questions: Questions) -> list[Case]:
    """Cases at the right object, in each question's own rationale, or else at the right answer."""
    prompter = Prompter(model, questions.shots)
    drafts = [_draft(prompter, example, worked_reply(example)) for example in questions.examples]
    cases = []
    completed = _with_candidates(Engine(model), drafts, False)
    for example, draft in zip(questions.examples, completed, strict=True):
        if isinstance(draft, _Draft):
            cases.append(draft.case)
        elif answer := _answer(prompter, example, worked_reply(example)):
            cases.append(Case(example.text, "answer", answer, answer=answer))
    return cases


def choice_after(
    prompter: Prompter, example: Example, said: str, target: str, rivals: Sequence[str]
) -> tuple[Prediction, Tokens] | None:
    """The choice that follows `said`, and the tokens that all its options start with."""
    whole, *others = (prompter.encode(example, said + word) for word in (target, *rivals))
    start = shared_length(prompter.encode(example, said.rstrip(" ")), whole)
    prediction = branch_point(prompter.tokenizer, start, whole, others)
    return (prediction, prediction.tokens[start:]) if prediction else None


def _answer(prompter: Prompter, example: Example, reply: str) -> Prediction | None:
    parsed = parse_answer(example, reply)
    false = [spoken(example, option) for option in example.options if option != example.answer]
    if parsed is None or not parsed.lead or not false:
        return None
    choice = choice_after(
        prompter, example, reply[: parsed.lead], spoken(example, example.answer), false
    )
    return choice[0] if choice and choice[0].rivals else None


def _draft(prompter: Prompter, example: Example, reply: str) -> _Draft | str:
    """A case that still lacks its counterfactual, or the reason why there is none."""
    parsed = parse_answer(example, reply)
    if not (rationale := reasoning(reply, parsed)):
        return "the reply has no rationale"
    mention = find_object(example, rationale, parsed.value if parsed else None)
    said = rationale[: mention.start] if mention else ""
    choice = mention and choice_after(prompter, example, said, mention.text, mention.candidates)
    if not mention or not choice:
        return "the rationale names nothing new about the subject"
    predicted, shared = choice
    passage = prompter.passage(example, reply)
    positions = key_positions(example, passage)
    answer = _answer(prompter, example, reply)
    if answer and "answer" in dict(example.spans) and "answer" in positions:
        answer = replace(answer, tokens=passage.tokens[: positions["answer"] + 1])
    case = Case(
        f"{example.text} {said}",
        mention.rule,
        predicted,
        (),
        answer,
        positions,
        digest(example.key),
    )
    about = replace(example, subject=find_subject(example, rationale))
    return _Draft(case, Story(about, said.rstrip(" "), shared, predicted.target))


def _with_candidates(engine: Engine, drafts: list[_Draft | str], own: bool) -> list[_Draft | str]:
    """Fill in missing candidates. The model's `own` objects must be its top tokens as encoded."""
    logits = engine.next_logits([d.case.object.tokens for d in drafts if isinstance(d, _Draft)])

    def complete(draft: _Draft, logits: Tensor) -> _Draft | str:
        predicted = draft.case.object
        if own and int(logits.argmax()) != predicted.target:
            return "the object is not the model's top token once the reply is encoded again"
        rivals = predicted.rivals or _runners_up(engine.model, logits, predicted.target)
        if not rivals:
            return "the object has no candidates"
        return replace(draft, case=replace(draft.case, object=replace(predicted, rivals=rivals)))

    return [complete(d, next(logits)) if isinstance(d, _Draft) else d for d in drafts]


def _runners_up(model: Model, logits: Tensor, target: int) -> Tokens:
    """The likeliest content words, other than respellings of the target."""
    words = {decode(model.tokenizer, [target]).strip().lower(): target}
    for token in logits.topk(min(50, len(logits))).indices.tolist():
        if is_content_word(word := decode(model.tokenizer, [token]).strip().lower()):
            words.setdefault(word, token)
    return tuple(words.values())[1 : 1 + _CANDIDATES]
