"""Real processes under `accelerate launch`: DDP, ZeRO-2 and ZeRO-3, and being killed."""

import json
import os
import signal
import sys
import time

import oracles
import psutil
import pytest
import tiny
import torch
from cli import ROOT, finish, launch, logged_steps, start, tracetune, write_questions
from safetensors.torch import load_file
from torch.testing import assert_close

import tracetune as tt

MASK = tt.Mask(((1, 0), (1, 3), (2, 1)), (1,))
SCRIPT = ROOT / "train" / "ssft.py"
ALONE = {"alone": 0, "anchored": 0.5}
"""The unbroken runs on one process, and their drift penalties."""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Eleven questions in batches of five: each epoch ends in a batch smaller than two ranks."""
    folder = tmp_path_factory.mktemp("job")
    MASK.save(folder / "mask.json")
    settings = {
        "model": tiny.save(folder / "model"),
        "data": str(write_questions(folder / "train.jsonl", 11)),
        "test": str(write_questions(folder / "test.jsonl", 7, start=20)),
        "mask": str(folder / "mask.json"),
        **{"shots": 1, "max_new_tokens": 3, "monitor_every": 10, "monitor_limit": 3},
        **{"epochs": 7, "batch_size": 5, "lr": 1e-3, "weight_decay": 0.1, "schedule": "cosine"},
        "checkpoint_every": 2,
        "dtype": "float32",
    }
    (folder / "job.yaml").write_text(json.dumps(settings))
    for out, penalty in ALONE.items():
        flags = ["--config", folder / "job.yaml", "--drift_penalty", penalty, "--out", folder / out]
        assert tracetune("train", "ssft", *flags) == 0
    return folder


def adapter(folder):
    return load_file(folder / "adapter" / "adapter_model.safetensors")


def history(folder, name):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [(row["train/step"], row[name]) for row in rows if name in row]


def assert_only_the_mask_changed(job, out):
    base, tuned = tiny.model(), tt.load_model(job / "model", out / "adapter")
    covered = oracles.masked_weights(base, MASK)
    for name, weight in tuned.network.named_parameters():
        assert torch.equal(weight != base.network.get_parameter(name), covered[name]), name


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, finish(process, None)
        time.sleep(0.002)


def kill(process):
    """The launcher's workers are in process groups of their own."""
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        member.kill()
    finish(process, -signal.SIGKILL)


def assert_equals_one_process(job, out, alone):
    assert_close(adapter(out), adapter(job / alone), atol=2e-5, rtol=1e-3)
    assert_only_the_mask_changed(job, out)
    for name in ("train/loss", "train/grad_norm", "drift/kl", "lens/mlp_preference"):
        expected = dict(history(job / alone, name))
        assert dict(history(out, name)) == pytest.approx(expected, 1e-3, 1e-6)


@pytest.mark.parametrize("config", ["ddp", "zero2"])  # the chain below does so under ZeRO-3
def test_two_processes_with_no_penalty_equal_one(job, config, tmp_path):
    flags = ["--config", job / "job.yaml", "--out", tmp_path, "--micro_batch_size", 2]
    finish(launch(config, SCRIPT, *flags))
    assert_equals_one_process(job, tmp_path, "alone")


@pytest.mark.parametrize("config", ["ddp", "zero2", "zero3"])
def test_two_processes_that_are_killed_and_resumed_equal_one_unbroken(job, config, tmp_path):
    command = [SCRIPT, "--config", job / "job.yaml", "--out", tmp_path, "--micro_batch_size", 2]
    command += ["--drift_penalty", ALONE["anchored"]]
    first = launch(config, *command)
    wait_for((tmp_path / "unfinished" / "checkpoints" / "step-4").exists, first)
    kill(first)
    output = finish(launch(config, *command, "--gradient_checkpointing"))
    assert "Resumed after step" in output
    assert ("The model loaded in shards" in output) == (config == "zero3")
    assert_equals_one_process(job, tmp_path, "anchored")
    assert len(list((tmp_path / "wandb").glob("offline-run-*"))) == 2


def test_a_kill_in_the_middle_of_a_save_loses_nothing(job, tmp_path):
    # The third save writes half of its file, and then the process kills itself.
    program = """
import os, signal, torch
from tracetune.cli import main
save, saves = torch.save, []
def die_in_the_third(state, path):
    save(state, path)
    saves.append(path)
    if len(saves) == 3:
        os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = die_in_the_third
main()
"""
    command = ["train", "ssft", "--config", job / "job.yaml", "--out", tmp_path]
    finish(start(sys.executable, "-c", program, *command), -signal.SIGKILL)
    # W&B's reader takes the newest run, and cannot tell which that is within one second.
    (tmp_path / "wandb").rename(tmp_path / "killed")
    assert tracetune(*command, "--lr", 0.5) == 2
    assert tracetune(*command, "--overwrite") == 0
    assert_close(adapter(tmp_path), adapter(job / "alone"), atol=1e-6, rtol=0)

    # It had logged to step 6, and went on from step 4.
    steps = [step for step, _ in history(tmp_path, "train/loss")]
    assert steps == [*range(1, 7), *range(5, 22)]
    assert logged_steps(tmp_path, "train/loss") == steps[6:]


def test_sigterm_saves_a_checkpoint_and_stops(job, tmp_path):
    command = [SCRIPT, "--config", job / "job.yaml", "--out", tmp_path, "--checkpoint_every", 0]
    process, log = (
        start(sys.executable, *command, "--epochs", 999),
        tmp_path / "unfinished/metrics.jsonl",
    )
    wait_for(lambda: log.exists() and "train/loss" in log.read_text(), process)
    os.kill(process.pid, signal.SIGTERM)
    assert "Run the same command to resume" in finish(process, 143)
    last = history(log.parent, "train/loss")[-1][0]
    assert [path.name for path in (log.parent / "checkpoints").iterdir()] == [f"step-{last}"]


@pytest.mark.parametrize("method", ["ssft", "sft"])
def test_zero3_in_bfloat16_saves_float32_updates(job, method, tmp_path):
    flags = ["--dtype", "bfloat16", "--lr", 1e-5, "--epochs", 1, "--method", method, "--merge"]
    flags += ["--model", gemma := tiny.save(tmp_path / "model", "gemma2")]
    flags += ["--drift_penalty", int(method == "ssft")]
    finish(launch("zero3", SCRIPT, "--config", job / "job.yaml", "--out", tmp_path, *flags))
    name, base = "model.layers.1.mlp.down_proj.weight", tiny.network("gemma2")
    tuned = tt.load_model(gemma, tmp_path / "adapter").network.get_parameter(name)
    before = base.get_parameter(name)
    update = tuned - (before.bfloat16() if method == "sft" else before)
    assert 2e-6 < update.abs().median() < 4e-5
    assert tt.load_model(tmp_path / "merged").identity.family == "gemma2"


@pytest.mark.parametrize(("config", "family"), [("zero2", "phimoe"), ("zero3", "gemma2")])
def test_by_default_two_processes_train_a_published_model_as_one_does(
    job, config, family, tmp_path
):
    model = tiny.save(tmp_path / "model", family, stored=torch.bfloat16)
    flags = ["--config", job / "job.yaml", "--model", model, "--dtype", "auto", "--epochs", 1]
    flags += ["--micro_batch_size", 2]
    assert tracetune("train", "ssft", *flags, "--out", tmp_path / "one") == 0
    finish(launch(config, SCRIPT, *flags, "--out", tmp_path / "two"))
    losses, lens = (
        [dict(history(tmp_path / out, name)) for out in ("one", "two")]
        for name in ("train/loss", "lens/mlp_preference")
    )
    assert losses[0] == pytest.approx(losses[1], 0.03)
    assert lens[0][0] == pytest.approx(lens[1][0], 1e-3)  # the monitor reads in float32


def test_a_chain_on_two_processes_splits_its_examples_and_loses_none(job, tmp_path):
    (tmp_path / "pairs.tsv").write_text(
        "prompt\tcounterfactual\nIs it\tSo\nA river\tThe\nMay\tJune\n"
    )
    flags = [
        "--model",
        tiny.save(tmp_path / "model", "gpt2"),
        "--data",
        job / "test.jsonl",
        "--hold_out",
        0,
        "--shots",
        1,
    ]
    flags += ["--dtype", "float32"]
    flags += ["--max_new_tokens", 4, "--heads.data", tmp_path / "pairs.tsv", "--mask.heads", 3]
    assert tracetune("run", *flags, "--out", tmp_path / "one") == 0
    finish(launch("zero3", "-m", "tracetune", "run", *flags, "--out", tmp_path / "two"))

    one, two = tmp_path / "one", tmp_path / "two"
    assert len(tt.Evaluation.load(two / "after").records) == 7
    assert tt.Evaluation.load(two / "after") == tt.Evaluation.load(one / "after")
    assert_close(
        tt.Scores.load(two / "heads").values,
        tt.Scores.load(one / "heads").values,
        atol=1e-6,
        rtol=0,
    )
    assert tt.Mask.load(two / "mask") == tt.Mask.load(one / "mask")
    assert_close(adapter(two / "train"), adapter(one / "train"), atol=2e-5, rtol=0)
