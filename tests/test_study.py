import json
import os
from math import isnan

import numpy as np
import oracles
import pandas as pd
import pytest
import tiny
from cli import records, tracetune, write_questions
from scipy import stats

import tracetune as tt
from tracetune.data.prompts import Prompter
from tracetune.evaluation.choices import option_likelihoods
from tracetune.evaluation.intervals import change_over_seeds


def test_likelihoods_on_winogrande_equal_lm_evaluation_harness(published, gpt2):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks.winogrande import preprocess_winogrande as task

    count = int(os.environ.get("TRACETUNE_TEST_QUESTIONS", 20))
    lines = (published / "winogrande" / "dev.jsonl").read_text().splitlines()[:count]
    # tracetune closes up the double spaces of some sentences, so the harness gets them closed too.
    rows = [
        {**row, "sentence": " ".join(row["sentence"].split())} for row in map(json.loads, lines)
    ]
    requests = [
        Instance("loglikelihood", row, (context, f" {task.doc_to_target(row)}"), 0)
        for row in rows
        for context in task.doc_to_choice(row)
    ]
    harness = HFLM(gpt2.network, tokenizer=gpt2.tokenizer, batch_size=16)
    theirs = np.reshape([value for value, _ in harness.loglikelihood(requests, True)], (-1, 2))

    questions = tt.load_questions(published / "winogrande", limit=count)
    ours = option_likelihoods(tt.Engine(gpt2), questions.examples)
    np.testing.assert_allclose(ours, theirs, atol=2e-3)
    right = [
        record.correct for record in tt.evaluate(gpt2, questions, scoring="likelihood").records
    ]
    assert right == (theirs.argmax(1) == list(map(task.doc_to_text, rows))).tolist()


def test_rationale_losses_equal_the_stock_models():
    model, questions = tiny.model(), tt.load_questions("animals", limit=3, shots=1)
    lessons = map(Prompter(model, questions.shots).lesson, questions.examples)
    expected = [float(oracles.mean_loss(model.network, [lesson])) for lesson in lessons]
    assert tt.rationale_losses(model, questions) == {"animals": pytest.approx(expected, 1e-4)}


def test_the_interval_over_seeds_covers_the_truth_and_is_students_for_one_question():
    draw = np.random.default_rng(0)
    worlds = [
        0.3 + draw.normal(size=(3, 1)) / 5 + draw.normal(size=40) + draw.normal(size=(3, 40))
        for _ in range(300)
    ]
    covered = [
        low < 0.3 < high for _, low, high in (change_over_seeds([world]) for world in worlds)
    ]
    assert 0.93 < np.mean(covered) < 1
    seeds = [0.1, 0.4, 0.2]
    assert change_over_seeds([np.c_[seeds]])[1:] == pytest.approx(
        stats.ttest_1samp(seeds, 0).confidence_interval()
    )
    assert change_over_seeds([np.zeros((3, 8))], accuracy=True).high > 0.25
    assert isnan(change_over_seeds([np.ones((1, 5))]).low)


def test_ssfts_lead_is_paired_by_seed_so_what_the_seeds_share_cancels():
    def runs(*losses):
        return [tt.Measures(1, {"loss": {"own": [loss]}}) for loss in losses]

    ssft, control = [1.0, 2.0, 3.0], [1.1, 2.2, 3.1]
    methods = {"ssft": runs(*ssft), "random": runs(*control)}
    methods["random"][0].values["a measure that the others lack"] = {"own": [0.0]}
    study = tt.summarise(runs(4.0)[0], methods, [])
    (lead,) = study.leads.itertuples()
    assert (lead.low, lead.high) == pytest.approx(
        stats.ttest_rel(ssft, control).confidence_interval()
    )
    assert study.wide_leads().values.tolist() == [["random", "-0.133 [-0.277, +0.010]"]]


def test_the_plot_draws_each_end_of_an_interval_that_is_cut_off():
    rows = [("ID", 0.9, 0.5, 1.0), ("OOD", 0.0, -0.1, 0.1)]
    table = pd.DataFrame(rows, columns=["domain", "change", "low", "high"])
    (point,) = tt.figures.gains(table.assign(method="sft", measure="generate")).data
    assert (*point.error_y.arrayminus, *point.error_y.array) == pytest.approx((40, 10))


def test_a_study_tries_each_rate_then_each_seed_in_one_group_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save("model")
    tt.Mask(((1, 0), (2, 1)), (1,)).save("mask.json")
    write_questions(tmp_path / "questions.jsonl", 20)
    write_questions(tmp_path / "other.jsonl", 4, start=50)
    flags = ["--model", "model", "--data", "questions.jsonl", "--ood", "other.jsonl", "--shots", 0]
    flags += ["--hold_out", 0.2, "--mask", "mask.json", "--max_new_tokens", 2, "--rates", 1, 20]
    flags += ["--methods", "sft", "random", "--group", "mine"]
    assert tracetune("train", "study", *flags, "--seeds", 1) == 0
    out = tmp_path / "runs" / "study"
    done = {path: path.stat().st_mtime_ns for path in out.glob("trials/*/run.json")}
    assert tracetune("train", "study", *flags, "--seeds", 2, "--overwrite") == 0

    assert len(done) == 5 and all(path.stat().st_mtime_ns == time for path, time in done.items())
    assert {path.name for path in out.glob("trials/*seed1")} == {
        "sft-lr0.0002-seed1",
        "random-lr0.001-seed1",
    }
    assert records(out / "trials" / "sft-lr0.0002-seed1", "run")[0]["run_group"] == "mine"
    table = (
        pd.read_csv(out / "study.csv")
        .fillna({"domain": ""})
        .set_index(["method", "measure", "domain"])
    )
    assert table.high["sft", "loss", ""] < 0 < table.change["sft", "drift", ""]
    accuracies = table.query("measure == 'likelihood'")  # of four questions, with two options
    assert accuracies.at_chance.eq(accuracies["mean"].between(0.2, 0.8)).all()
    assert table.change["base"].eq(0).all()
