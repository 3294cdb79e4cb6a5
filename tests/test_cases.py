from dataclasses import replace

import oracles
import pytest
import tiny

import tracetune as tt
from tracetune.data.prompts import Prompter
from tracetune.interpret.counterfactuals import Story, counterfactuals
from tracetune.interpret.objects import find_object, find_subject
from tracetune.interpret.rationales import gold_cases
from tracetune.model.tokens import decode

PERU = tt.Example("Is Peru's food hot?", "yes", subject="Peru", object="Lima", candidates=("sol",))
TEA = tt.Example("Where is tea kept?", "A", ("tin", "garden shed."), subject="tea")


@pytest.mark.parametrize(
    ("example", "rationale", "answer", "expected"),
    [
        (PERU, "Peru has a solid sol, and Lima.", "yes", ("sol", ("Lima",), "fields")),
        (PERU, "Sol is money.", "yes", ("Sol", ("Lima",), "fields")),
        (TEA, "Not a tin but a garden shed is dry.", "B", ("garden shed", ("tin",), "option")),
        (TEA, "Usually teas and tea are kept in a dry place.", "A", ("dry", (), "new word")),
        (PERU, "Famously, Peru is a hot country.", None, ("country", ("Lima", "sol"), "new word")),
        (PERU, "Peru's food is hot.", "yes", None),
    ],
)
def test_the_object_is_found_by_the_first_rule_that_applies(example, rationale, answer, expected):
    mention = find_object(example, rationale, answer)
    assert (mention and mention[1:]) == expected
    assert not mention or rationale[mention.start :].startswith(mention.text)


def test_a_missing_subject_is_what_the_rationale_repeats_first():
    example = tt.Example("Could a car outrun the Great Bustard?", "yes", subject="Otis tarda")
    assert find_subject(example, "The great bustard is slower than a car.") == "Great Bustard"


def test_a_swap_that_changes_nothing_is_retried(smol):
    example = tt.Example("What is spoken in Peru?", "Spanish", subject="Peru")
    prompter = Prompter(smol, tt.load_questions("countries").shots)
    (spanish,) = smol.tokenizer(" Spanish")["input_ids"]
    story = Story(example, "The main language of Peru is", (), spanish)
    alike = [replace(example, subject=name) for name in ("Chile", "Spain", "Peru")]

    def swap(donors):
        return counterfactuals(tt.Engine(smol), prompter, [story], donors)[0]

    assert swap(alike) is None
    text = decode(smol.tokenizer, swap([*alike, replace(example, subject="Japan")]))
    assert "spoken in Japan?" in text
    assert text.endswith("The main language of Japan is")


@pytest.mark.parametrize("name", ["smol", "gpt2"])
def test_cases_from_a_real_models_rationales(name, request, tmp_path):
    model = request.getfixturevalue(name)
    cases = tt.question_cases(
        model, tt.load_questions("countries", "train", limit=5), max_new_tokens=32
    )
    assert len(cases.cases) + sum(cases.unusable.values()) == 5
    assert cases.describe().startswith(f"{len(cases.cases)} of 5 examples are usable")
    case = cases.cases[0]
    assert oracles.forward(model, case.object.tokens)[0][-1].argmax() == case.object.target
    assert oracles.forward(model, case.counterfactual)[0][-1].argmax() != case.object.target
    assert case.object.rivals and case.object.target not in case.object.rivals
    assert decode(model.tokenizer, case.answer.tokens).endswith("the answer is")
    assert {decode(model.tokenizer, [t]) for t in (case.answer.target, *case.answer.rivals)} == {
        " yes",
        " no",
    }
    cases.save(tmp_path)
    assert tt.Cases.load(tmp_path) == cases


def test_gold_cases_are_at_the_right_object_or_else_at_the_answer():
    model = tiny.model()
    examples = (replace(PERU, object="Spanish", rationale="The language of Peru is Spanish."), TEA)
    spoken, bare = gold_cases(model, tt.Questions("mine", examples))
    assert decode(model.tokenizer, spoken.object.tokens).endswith("of Peru is")
    assert decode(model.tokenizer, [spoken.object.target]) == " Span"
    assert decode(model.tokenizer, [*bare.object.tokens, bare.object.target]).endswith("is (A")


def test_no_usable_example_is_an_error_that_gives_the_reasons():
    with pytest.raises(tt.InputError, match=r"0 of 2 examples are usable\. Not usable: 2 because"):
        tt.Cases([], tiny.model().identity, {}, {"the reply has no rationale": 2})
