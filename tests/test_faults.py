"""A full disk, Ctrl-C, W&B failing and memory running out lose no finished work."""

import errno
import gc
import os
import signal
import weakref
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import wandb
from cli import tracetune, write_questions
from torch.testing import assert_close

import tracetune as tt
from tracetune import journal
from tracetune.data.prompts import Prompter
from tracetune.errors import Preempted
from tracetune.evaluation.answering import replies
from tracetune.model import loading

JOB = ["--model", "model", "--data", "questions.jsonl", "--shots", 1, "--max_new_tokens", 3]


@pytest.fixture
def here(tmp_path, monkeypatch, wandb_off):
    monkeypatch.chdir(tmp_path)
    tiny.save("model")
    tt.Mask(((1, 0),), (2,)).save("mask.json")
    write_questions(tmp_path / "questions.jsonl", 6)
    rows = "".join(f"Is {n} it,So {n}\n" for n in range(6))
    (tmp_path / "pairs.csv").write_text(f"prompt,counterfactual\n{rows}")


@pytest.mark.parametrize(
    ("command", "result"),
    [
        (["analyze", "evaluate", *JOB], "predictions.jsonl"),
        (["analyze", "heads", "--model", "model", "--data", "pairs.csv"], "heads.csv"),
    ],
)
def test_an_interrupted_ranking_or_evaluation_goes_on_where_it_was(here, command, result, capsys):
    def interrupted(items, label, total):
        items = iter(items)
        yield from (next(items) for _ in range(4))
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal, "track", interrupted)
        assert tracetune(*command, "--out", "broken") == 130
    with next(Path("broken").rglob("journal-0.jsonl")).open("a") as file:
        file.write('\n["cut sho')
    assert tracetune(*command, "--out", "broken") == 0
    assert "4 of 6 were done already" in capsys.readouterr().err
    assert tracetune(*command, "--out", "whole") == 0
    broken, whole = (Path(out, result).read_text() for out in ("broken", "whole"))
    assert [line[:10] for line in broken.split()] == [line[:10] for line in whole.split()]


def test_no_answer_is_kept_from_before_training_or_from_an_earlier_draw(here):
    model, questions = tiny.model(), tt.load_questions("questions.jsonl", shots=0)
    engine, prompter = tt.Engine(model), Prompter(model)
    with journal.journal_in(Path("sampled")):
        ask = partial(replies, engine, prompter, questions.examples, 3)
        assert ask(lambda logits: logits.argmin(-1)) != ask(lambda logits: logits.argmax(-1))
    with journal.journal_in(Path("trained")):
        before = tt.evaluate(model, questions, max_new_tokens=3).records
        tt.Trainer(model, questions, recipe=tt.Recipe(method="sft", lr=0.1)).train()
        assert tt.evaluate(model, questions, max_new_tokens=3).records != before


def test_each_stages_model_is_freed_before_the_next_one_loads(here, monkeypatch):
    load, loaded, alive = loading.check_model, [], []

    def check(model):
        alive.extend(filter(None, (reference() is not None for reference in loaded)))
        loaded.append(weakref.ref(model.network.get_input_embeddings().weight))
        load(model)

    monkeypatch.setattr(loading, "check_model", check)
    gc.disable()
    status = tracetune("run", *JOB, "--heads.data", "pairs.csv")
    gc.enable()
    assert (status, len(loaded), alive) == (0, 6, [])


def test_ctrl_c_in_training_saves_a_checkpoint(tmp_path):
    recipe = tt.Recipe(method="sft", epochs=9, checkpoint_every=0)
    trainer = tt.Trainer(tiny.model(), tiny.lessons(3), recipe=recipe, checkpoints=tmp_path)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(Preempted, match="Run the same command to resume"):
        for _ in trainer.steps():
            os.kill(os.getpid(), signal.SIGINT)
    assert trainer.checkpoints.steps() == [1]
    assert signal.signal(signal.SIGINT, inherited) is signal.default_int_handler


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_disk_is_named_and_the_last_checkpoint_is_kept(here, capsys):
    command = ["train", "ssft", *JOB, "--mask", "mask.json", "--epochs", 5, "--checkpoint_every", 2]
    save, saves = torch.save, []

    def fill(state, path):
        saves.append(path)
        save(state, path if len(saves) == 1 else "/dev/full")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "save", fill)
        assert tracetune(*command) == 1
    assert "the disk is full" in capsys.readouterr().err
    assert tracetune(*command) == 0
    assert "Resumed after step 2" in capsys.readouterr().err


def test_a_full_disk_leaves_the_earlier_results_whole(here, monkeypatch, capsys):
    assert tracetune("analyze", "evaluate", *JOB) == 0
    before = tt.Evaluation.load("runs/evaluate")

    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("pandas.DataFrame.to_csv", full)
    assert tracetune("analyze", "evaluate", *JOB, "--limit", 2, "--overwrite") == 1
    assert "Free some space" in capsys.readouterr().err
    assert tt.Evaluation.load("runs/evaluate") == before


def test_training_goes_on_when_wandbs_service_dies(here, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    wandb.teardown()
    log = tt.Run.log

    def log_then_stop_wandb(run, metrics):
        log(run, metrics)
        if metrics["train/step"] == 2:
            wandb.teardown()

    monkeypatch.setattr(tt.Run, "log", log_then_stop_wandb)
    assert (
        tracetune("train", "ssft", *JOB, "--mask", "mask.json", "--epochs", 4, "--monitor_every", 0)
        == 0
    )
    assert "W&B failed" in capsys.readouterr().err
    assert len(Path("runs/ssft/metrics.jsonl").read_text().splitlines()) == 4
    assert tt.load_model("model", "runs/ssft/adapter").tuned_parameters


def cramped(rows):
    """A model whose last MLP has room for so many rows."""

    def check(module, args):
        if args[0].shape[1] > rows:
            raise torch.OutOfMemoryError

    model = tiny.model()
    model.blocks[2].mlp.register_forward_pre_hook(check)
    return model


def test_running_out_of_memory_shrinks_the_pass_and_changes_no_result(capsys):
    small, plain, texts = cramped(24), tiny.model(), tiny.texts(*[5] * 12, prefix=4)
    assert_close(
        *(tt.rank_heads(m, tiny.cases(m, 3), "total").values for m in (small, plain)),
        atol=1e-5,
        rtol=0,
    )
    assert dict(tt.generate(tt.Engine(small), texts, 4)) == dict(
        tt.generate(tt.Engine(plain), texts, 4)
    )
    losses = [
        tt.Trainer(m, tiny.lessons(*[4] * 8), recipe=tt.Recipe(method="sft")).train()
        for m in (small, plain)
    ]
    assert losses[0] == pytest.approx(losses[1], 1e-5)
    assert "questions a pass" in capsys.readouterr().err
    with pytest.raises(torch.OutOfMemoryError):
        tt.Engine(small).run([tt.Branch(tiny.texts(30)[0])])
