import json
from dataclasses import replace

import oracles
import pandas as pd
import pytest
import tiny
import torch
from cli import ROOT, finish, launch, tracetune, write_questions
from torch.testing import assert_close

import tracetune as tt
from tracetune.data.prompts import Prompter
from tracetune.steering.directions import _unembeddings
from tracetune.steering.replies import attempt, attempts, steered_replies
from tracetune.steering.sweep import Setting, run_sweep

DIRECTION = torch.nn.functional.normalize(torch.linspace(-1, 1, 48), dim=0)
EXAMPLE = tt.Example("Is Peru big?", "yes", subject="Peru", object="Spanish")


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("where", ["object", "prompt", "reply", "all"])
def test_a_steered_reply_equals_a_naive_hook_with_uncached_decoding(where, relative):
    model = tiny.model("gpt2", chat=True)
    prompter, strength = Prompter(model, [EXAMPLE]), 2 if relative else 400
    one = attempt(prompter, EXAMPLE, "The language of Peru is Spanish. So the answer is yes.")
    assert prompter.reply_text(one.said) == "The language of Peru is"
    assert (
        model.tokenizer.decode(one.prompt[one.question :]).strip().startswith("Is Peru big?<end>")
    )

    reply = list(one.said) if where == "object" else []
    end = len(one.prompt) + len(reply)
    starts = {"object": end - 1, "reply": end, "prompt": one.question, "all": one.question}
    steered = slice(starts[where], None if where in ("reply", "all") else end)

    def hook(module, args, rows):
        size = rows[0, steered].norm(dim=-1, keepdim=True) if relative else 1
        rows[0, steered] += strength * size * DIRECTION

    with model.blocks[1].register_forward_hook(hook):
        while len(reply) < 12 and not (reply and prompter.is_finished(EXAMPLE, reply)):
            reply.append(
                int(model.network(torch.tensor([[*one.prompt, *reply]])).logits[0, -1].argmax())
            )
    steering = tt.Steering(DIRECTION, 1, strength, relative, where)
    trials = [(one, steering), (one, replace(steering, strength=0)), (one, None)]
    ours, plain, untouched = steered_replies(tt.Engine(model), prompter, trials, 12)
    assert ours == prompter.reply_text(reply) != plain
    assert untouched == one.reply


def test_a_setting_is_chosen_on_one_split_and_reported_on_the_other():
    def run(trials):
        # Strengths 2 and 3 work on the choosing split, and only 1 on the other.
        works = [setting.strength in ((2, 3) if item < 10 else (1,)) for item, setting in trials]
        return [{"gain": int(worked), "repaired": worked} for worked in works]

    settings = [Setting("a", 0, strength) for strength in (3.0, 2.0, 1.0)]
    sweep = run_sweep(settings, [0, 1], [10, 11, 12], run, ("repaired",))
    assert sweep.chosen == [Setting("a", 0, 2.0)]
    assert sweep.overview().repaired.tolist() == ["0 [0, 56] of 3"]


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_the_unembedding_control_is_the_direction_that_most_raises_its_token(family):
    model = tiny.model(family)
    directions = _unembeddings(model, [20, 21, 22])
    assert model.logits(directions).argmax(-1).tolist() == [20, 21, 22]
    assert_close(directions.norm(dim=1), torch.ones(3))


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    """A tiny model that writes rationales, and answers yes to everything."""
    folder = tmp_path_factory.mktemp("steering")
    questions = tt.load_questions(write_questions(folder / "questions.jsonl", 12), "train", shots=0)
    wrong = [
        replace(e, answer="yes", rationale="It has Spanish money.") for e in questions.examples
    ]
    trainer = tt.Trainer(
        model := tiny.model(),
        replace(questions, examples=wrong),
        recipe=tt.Recipe(method="sft", lr=1e-2, epochs=40),
    )
    trainer.train()
    trainer.save(folder / "model")
    model = tt.load_model(folder / "model")
    settings = {
        "model": str(folder / "model"),
        "data": str(folder / "questions.jsonl"),
        **{"shots": 0, "max_new_tokens": 24, "relative": True, "strengths": [0.01, 5]},
        **{"sae": str(tiny.sae(folder / "sae", model)), "layers": [1, 2]},
    }
    (folder / "job.yaml").write_text(json.dumps(settings))
    assert (
        tracetune("steer", "sweep", "--config", folder / "job.yaml", "--out", folder / "one") == 0
    )
    return folder


def test_a_sweep_has_its_controls_and_marks_the_oracles(taught):
    table = pd.read_csv(taught / "one" / "sweep.csv")
    names = set(table.direction)
    assert len(names) == 5 and {"random", "difference of means"} < names
    assert sum("(oracle)" in name for name in names) == 2
    assert table.split.value_counts().to_dict() == {"choose": 20, "report": 5}
    weak, strong = (table.query(f"split == 'choose' and strength == {k}") for k in (0.01, 5))
    assert (weak.repaired + weak.broken == 0).all() and (weak.perplexity_ratio == 1).all()
    gained = strong.query("layer == 2").set_index("direction").object_gained
    assert gained["object's unembedding (oracle)"] > gained["random"] == 0
    assert strong.perplexity_ratio.min() > 1

    trials = pd.read_csv(taught / "one" / "trials.csv")
    assert not set.intersection(*trials.groupby("split").question.agg(set))


def test_two_processes_split_the_questions_and_give_the_same_sweep(taught, tmp_path):
    finish(
        launch(
            "ddp", ROOT / "steer" / "sweep.py", "--config", taught / "job.yaml", "--out", tmp_path
        )
    )
    tables = (pd.read_csv(out / "sweep.csv") for out in (tmp_path, taught / "one"))
    pd.testing.assert_frame_equal(*tables, rtol=1e-3)


def test_evaluation_applies_a_saved_vector(taught, tmp_path, wandb_off):
    steering = replace(tt.Steering.load(taught / "one"), strength=5)
    assert "oracle" not in steering.name
    steering.save(tmp_path / "steering.json")
    flags = ["--data", taught / "questions.jsonl", "--shots", 0, "--max_new_tokens", 24]
    flags += ["--steering", tmp_path / "steering.json", "--out", tmp_path / "out"]
    assert tracetune("analyze", "evaluate", "--model", tiny.save(tmp_path / "other"), *flags) == 2
    assert tracetune("analyze", "evaluate", "--model", taught / "model", *flags) == 0

    model = tt.load_model(taught / "model")
    prompter, examples = Prompter(model), tt.load_questions(taught / "questions.jsonl").examples
    (one,) = attempts(tt.Engine(model), prompter, examples[:1], 24)
    naive = one.said + oracles.steered(model, steering.prompt(one.prompt + one.said), 1)
    reply = tt.Evaluation.load(tmp_path / "out").records[0].reply
    assert reply != one.reply and reply.startswith(prompter.reply_text(naive))
