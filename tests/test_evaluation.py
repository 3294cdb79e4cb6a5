import json

import numpy as np
import oracles
import pytest
import tiny
import torch

import tracetune as tt
from tracetune.data.prompts import Prompter
from tracetune.evaluation.intervals import paired_change, proportion
from tracetune.evaluation.results import Record


def evaluation(**sets):
    return tt.Evaluation(
        [
            Record(name, f"Q{i}", [], "yes", {"1": "yes", "0": "no"}.get(mark), mark == "1", "")
            for name, marks in sets.items()
            for i, mark in enumerate(marks)
        ],
        "model",
    )


def test_greedy_ignores_a_generation_config_that_samples():
    model, questions = tiny.model(), tt.load_questions("animals", limit=3, shots=1)
    model.network.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=3.0)
    prompter = Prompter(model, questions.shots)
    records = tt.evaluate(model, questions, max_new_tokens=6).records
    for example, record in zip(questions.examples, records, strict=True):
        assert record.reply == prompter.reply_text(
            oracles.generate(model, prompter.encode(example), 6)
        )


@pytest.mark.parametrize("name", ["smol", "gpt2"])
def test_replies_equal_generate_up_to_the_first_answer(name, request):
    model, questions = request.getfixturevalue(name), tt.load_questions("animals", limit=3, shots=2)
    prompter, record = Prompter(model, questions.shots), tt.evaluate(model, questions).records[1]
    prompt = torch.tensor([prompter.encode(questions.examples[1])])
    stock = model.network.generate(prompt, do_sample=False, max_new_tokens=24, pad_token_id=0)
    assert prompter.reply_text(stock[0, prompt.shape[1] :].tolist()) == record.reply
    assert record.reply.endswith(f"So the answer is ({record.prediction}).")


def test_a_prompt_that_leaves_no_room_to_answer_is_refused():
    with pytest.raises(tt.InputError, match="does not fit the 2048-token context"):
        tt.evaluate(tiny.model(), tt.load_questions("animals", limit=1), max_new_tokens=2000)


def test_no_answer_is_wrong_and_unparsed_and_every_prediction_is_saved(tmp_path):
    result = evaluation(mine="11?0", other="1")
    result.save(tmp_path)
    assert tt.Evaluation.load(tmp_path) == result
    saved = json.loads((tmp_path / "results.json").read_text())
    assert (saved["accuracy"], saved["sets"][0]["unparsed"]) == (0.5, 0.25)
    row = json.loads((tmp_path / "predictions.jsonl").read_text().splitlines()[2])
    assert [row[k] for k in ("question", "answer", "prediction", "correct")] == [
        "Q2",
        "yes",
        None,
        False,
    ]


def test_wilsons_interval():
    assert proportion([True] * 81 + [False] * 182) == pytest.approx(
        (0.308, 0.2553, 0.3662), abs=1e-4
    )


@pytest.mark.parametrize(("gain", "loss"), [(0.2, 0.05), (0.02, 0.02), (0.3, 0.3)])
@pytest.mark.parametrize("sets", [1, 3])
def test_paired_intervals_cover_the_true_change(gain, loss, sets):
    draw, kinds = np.random.default_rng(0), [(False, True), (True, False), (True, True)]
    covered = width = 0
    for _ in range(400):
        drawn = draw.choice(3, (sets, 60), p=[gain, loss, 1 - gain - loss])
        change = paired_change([[kinds[kind] for kind in row] for row in drawn])
        covered += change.low <= gain - loss <= change.high
        width += (change.high - change.low) / 400
    assert covered / 400 >= 0.92
    exact = 2 * 1.96 * ((gain + loss - (gain - loss) ** 2) / (60 * sets)) ** 0.5
    assert width < 1.35 * exact


def test_runs_are_paired_by_question_with_a_mean_over_the_other_sets():
    before, after = evaluation(a="1000", b="11", c="0000"), evaluation(a="1110", b="10", c="0000")
    after.records[:4] = after.records[3::-1]
    table = tt.compare({"before": before, "after": after}).table.set_index(["run", "set"])
    assert list(table.accuracy["after"]) == [0.75, 0.5, 0, 0.25]
    assert list(table.change["after"]) == [0.5, -0.5, 0, -0.25]
    expected = paired_change([[(True, True), (False, True), (False, True), (False, False)]])
    assert table.change_low["after", "a"] == expected.low


def test_runs_on_different_questions_are_refused():
    with pytest.raises(tt.InputError, match="different questions"):
        tt.compare({"x": evaluation(a="10"), "y": evaluation(a="101")})
