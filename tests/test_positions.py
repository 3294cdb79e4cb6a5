import numpy as np
import oracles
import pytest
import tiny
from numpy.testing import assert_allclose

import tracetune as tt
from tracetune.data.answers import worked_reply
from tracetune.data.example import POSITIONS
from tracetune.data.prompts import Prompter
from tracetune.interpret.lens import Curves
from tracetune.interpret.positions import key_positions
from tracetune.interpret.rationales import gold_cases

OWL = tt.Example(
    "Can a barn owl swim?",
    "no",
    subject="Barn Owl",
    rationale="A barn owl is a bird. Thus, an owl cannot swim.",
)
TEA = tt.Example(
    "Where is tea kept?",
    "B",
    ("sky", "tin"),
    subject="tea",
    rationale="Tea must stay dry, so it is in a tin.",
)


def words(model, example):
    """The word at each position, or the one that it predicts."""
    passage = Prompter(model, [OWL]).passage(example, worked_reply(example))
    predicts = ("object", "conclusion", "answer")
    return {
        name: passage.piece(at + (name in predicts))
        for name, at in key_positions(example, passage).items()
    }


@pytest.mark.parametrize("name", ["gpt2", "smol"])
def test_the_seven_positions_of_a_yes_no_rationale(name, request):
    found = words(request.getfixturevalue(name), OWL)
    assert [found[name] for name in POSITIONS] == [
        " a",
        " owl",
        "?",
        " bird",
        " Thus",
        " cannot",
        " no",
    ]


def test_those_of_a_multiple_choice_rationale(smol):
    found = words(smol, TEA)
    assert [found[name] for name in POSITIONS] == [" is", " tea", "?", " tin", " so", " tin", "B"]


def test_a_users_spans_take_their_place(gpt2, tmp_path):
    marked = tt.with_spans(OWL, ["subject=barn", "conclusion = swim", "adverb=an", "control=Can"])
    tt.save_questions([marked], tmp_path / "marked.jsonl")
    found = words(gpt2, *tt.load_questions(tmp_path / "marked.jsonl").examples)
    assert [found[n] for n in ("subject", "conclusion", "adverb", "control")] == [
        " barn",
        " swim",
        " an",
        " Can",
    ]
    with pytest.raises(tt.InputError, match="Write name=text"):
        tt.with_spans(OWL, ["verb=swim"])


def test_the_lens_tracks_the_object_until_it_is_said_and_then_the_answer():
    model, example = tiny.model(), tt.with_spans(OWL, ["object=bird"])
    questions = tt.Questions("mine", (tt.Example(**{**vars(example), "candidates": ("fish",)}),))
    (case,) = gold_cases(model, questions)
    curves, logits = tt.lens_curves(model, [case]), oracles.forward(model, case.answer.tokens)[0]
    assert tuple(curves.at) == POSITIONS
    for name in ("control", "subject", "question_end", "adverb", "conclusion"):
        tracked = case.object if name in POSITIONS[:4] else case.answer
        expected = logits[case.positions[name]].softmax(-1)[tracked.target]
        assert_allclose(curves.at[name][0, 0, -1, 0], expected, rtol=1e-3)
    coverage = tt.Cases([case], model.identity, {}, {"why": 3}).coverage()
    assert coverage.set_index("position").share["all"] == 0.25


def test_stability_grows_with_the_sample_and_is_low_for_noise():
    noise = np.random.default_rng(0).random((200, 3, 12, 2))
    noise[:, 0, 7] += 0.3
    table = Curves({"object": noise}).stability().set_index(["component", "cases"])
    assert table.correlation["residual"].is_monotonic_increasing
    assert table.same_peak["residual", 200] == 1
    assert table.correlation["mlp", 10] < 0.5
