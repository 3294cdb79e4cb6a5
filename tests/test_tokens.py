import calendar

import pytest
import tiny
import torch

import tracetune as tt
from tracetune.data.prompts import Prompter, conversation
from tracetune.model.tokens import decode

SHOTS = tt.load_questions("countries").shots
QUESTION = tt.Example("Does France have a river?", "yes", rationale="It has the Seine.")


def prediction(model, *pair):
    (case,) = tt.pair_cases(model, [tt.Pair(*pair)]).cases
    return case.object, case.counterfactual


@pytest.mark.parametrize(
    "template", [tiny.CHAT_TEMPLATE, tiny.CHAT_TEMPLATE.replace("bos_token", "''")]
)
def test_a_chat_prompt_is_exactly_the_templates_ids(template):
    model = tiny.model()
    model.tokenizer.chat_template = template
    tokens = Prompter(model, SHOTS).encode(QUESTION)
    messages = conversation(SHOTS, QUESTION)
    expected = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    assert list(tokens) == expected["input_ids"]
    assert tokens.count(0) == template.count("bos_token")


@pytest.mark.parametrize(("chat", "stop"), [(False, "</s>"), (True, "<end>")])
def test_a_lesson_is_the_rationale_the_answer_and_the_stop(chat, stop):
    model = tiny.model(chat=chat)
    assert model.tokenizer.pad_token == "</s>"
    prompter = Prompter(model, SHOTS)
    tokens, start = prompter.lesson(QUESTION)
    assert tokens[:start] == prompter.encode(QUESTION)
    taught = decode(model.tokenizer, tokens[start:])
    assert taught.strip() == f"It has the Seine. So the answer is yes.{stop}"


def test_a_lesson_keeps_the_space_that_a_template_puts_before_a_reply():
    model = tiny.model()
    model.tokenizer.chat_template = (
        "{% for m in messages %}{{ '[Q] ' + m.content + ' [/Q]' if m.role == 'user' "
        "else ' ' + m.content + eos_token }}{% endfor %}"
    )
    turns = conversation([QUESTION], QUESTION)[:2]
    expected = model.tokenizer.apply_chat_template(turns)["input_ids"]
    assert list(Prompter(model).lesson(QUESTION).tokens) == expected


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("month", calendar.month_name[1:])
def test_an_answer_is_encoded_with_its_prompt_and_is_never_a_bare_space(kind, month):
    model = tt.Model.of(tiny.network(), tiny.tokenizer(kind))
    chosen, _ = prediction(model, "The answer is", "The money is", f" {month}")
    together = tuple(model.tokenizer(f"The answer is {month}")["input_ids"])
    assert (*chosen.tokens, chosen.target) == together[: len(chosen.tokens) + 1]
    assert month.startswith(decode(model.tokenizer, [chosen.target]).strip() or "a bare space")


def test_answers_that_start_alike_are_scored_where_they_first_differ(smol):
    chosen, counterfactual = prediction(smol, "It ended in", "It began in", " 1945", " 1918")
    assert decode(smol.tokenizer, chosen.tokens) == "It ended in 19"
    assert decode(smol.tokenizer, counterfactual) == "It began in 19"
    assert decode(smol.tokenizer, [chosen.target, *chosen.rivals]) == "41"


@pytest.mark.parametrize(
    ("gap", "target"), [("", " Paris"), (" ", "Paris"), ("", "Paris"), ("", "")]
)
def test_the_space_before_a_target_may_be_on_either_side_or_lost(smol, gap, target):
    prompts = [f"The capital of {country} is{gap}" for country in ("France", "Italy")]
    chosen, counterfactual = prediction(smol, *prompts, target)
    assert (
        decode(smol.tokenizer, [*chosen.tokens, chosen.target]) == "The capital of France is Paris"
    )
    assert decode(smol.tokenizer, counterfactual) == "The capital of Italy is"


def test_a_target_that_finishes_a_word_gets_no_space(gpt2):
    chosen, _ = prediction(gpt2, "She read a novel by Dostoev", "She read a novel by Hem", "sky")
    assert decode(gpt2.tokenizer, [chosen.target]) == "sky"
    with pytest.raises(tt.InputError, match="joins the prompt's ending ' Lump'"):
        prediction(gpt2, "He flew to Kuala Lump", "He flew to Buenos Air", "ur")


def test_the_default_foil_is_the_counterfactuals_top_token(smol):
    chosen, _ = prediction(smol, "One, two, three,", "A, B, C,")
    assert decode(smol.tokenizer, [chosen.target, *chosen.rivals]) == " four D"


def test_a_foil_equal_to_the_target_is_refused():
    with pytest.raises(tt.InputError, match="no token tells"):
        prediction(tiny.model(), "The capital is", "The river is", " Paris", " Paris")


def test_sharing_changes_no_token_where_a_block_merges_with_what_follows(gpt2):
    prompts = ["Say it twice:\n\n", "Say it twice:\n\nHello", "Say it twice:\n\n\nHello"]
    cases = tt.pair_cases(gpt2, [tt.Pair(prompt, "No") for prompt in prompts]).cases
    encoded = gpt2.tokenizer(prompts, return_tensors=None)["input_ids"]
    assert encoded[1][: len(encoded[0])] != encoded[0]
    assert [list(case.object.tokens) for case in cases] == encoded
    tops = [int(gpt2.network(torch.tensor([ids])).logits[0, -1].argmax()) for ids in encoded]
    assert [case.object.target for case in cases] == tops
