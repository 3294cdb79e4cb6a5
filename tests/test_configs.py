"""Every shipped config, on a shrunken model of its family."""

import json

import pandas as pd
import pytest
import tiny
import torch
import wandb
import yaml
from cli import ROOT, tracetune, write_questions
from transformers import LlamaConfig

import tracetune as tt
from tracetune.config import load_config, shipped, stages

FAMILIES = {"gemma-2": "gemma2", "Llama-2": "llama", "SmolLM2": "llama"}


@pytest.fixture
def small(tmp_path, monkeypatch, wandb_off):
    """Flags that shrink a chain. A random model recalls nothing, so it is traced on pairs."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pairs.csv").write_text("prompt,counterfactual\nIs it,So\nA river,The\n")
    write_questions(tmp_path / "train.jsonl", 10)
    write_questions(tmp_path / "other.jsonl", 2, start=50)
    return ["--data", "train.jsonl", "--ood", "other.jsonl", "--shots", 1, "--max_new_tokens", 2]


def configs_with(stage):
    return [name for name in shipped() if stage in load_config(name).get("stages", {})]


def test_no_shipped_config_is_left_untested():
    by_stage = [name for stage in ("compare", "das") for name in configs_with(stage)]
    assert set(shipped()) - set(by_stage) == {
        "analysis",
        "low-drift",
        "paper/llama2-7b-sae",
        "steering-demo",
        "study",
    }


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """The cyclic demo, on a small cycle of a user's own and on small sums."""
    folder = tmp_path_factory.mktemp("toy")
    (folder / "notes.yaml").write_text(
        'question: "{offset} above {input}?"\nitems: [do, re, mi, fa, so]'
    )
    flags = ["--task", folder / "notes.yaml", "addition", "--largest", 10, "--style", "plain"]
    flags += ["--offsets", "digits", "--das.pairs", 32, "--das.epochs", 1, "--das.ranks", 2]
    flags += ["--interchange.pairs", 16, "--fourier.prompts", 4, "--fourier.strengths", 1]
    teach = ["--teach.layers", 2, "--teach.width", 32, "--teach.epochs", 130, "--teach.lr", 0.01]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "disabled")
        wandb.teardown()
        assert tracetune("run", "cyclic-demo", *flags, *teach, "--out", folder / "demo") == 0
    wandb.teardown()
    return folder / "demo", flags


def test_the_cyclic_demo_reports_every_experiment_and_its_mask_trains(toy, small):
    out = toy[0]
    accuracy = pd.read_csv(out / "teach" / "accuracy.csv").set_index(["pairs", "task"]).accuracy
    assert accuracy["taught"].min() > 0.9 and len(accuracy["held out"]) == 2
    assert list(pd.read_csv(out / "interchange" / "iia.csv"))[:4] == [
        "layer",
        "position",
        "label",
        "iia",
    ]
    page = (out / "report.html").read_text()
    titles = [
        "from scratch",
        "circular probes",
        "Fourier probes",
        "Patching between",
        "under ablation",
    ]
    assert [title for title in [*titles, "best steering"] if title not in page] == []
    flags = ["--model", out / "teach/model", "--data", "weekdays", "--limit", 4, "--shots", 0]
    assert tracetune("train", "ssft", *flags, "--mask", out / "neurons", "--monitor_every", 0) == 0


@pytest.mark.parametrize(
    ("name", "family"),
    [("phi-mini-moe", "phimoe"), ("llama3.1-8b", "llama"), ("phi-mini-moe", "lfm2")],
)
def test_a_cyclic_config_runs(name, family, toy, small, tmp_path):
    out, flags = toy
    words = tt.load_model(out / "teach" / "model").tokenizer
    model = tt.Model.of(tiny.network(family, vocab_size=len(words)), words)
    # With the numbers on an arc, so short a training leaves the sum smooth enough to probe.
    numbers = words.convert_tokens_to_ids(list(map(str, range(1, 21))))
    angles = torch.arange(20) / 7
    for table in (model.network.get_input_embeddings(), model.network.lm_head):
        table.weight[numbers] = torch.stack([angles.cos(), angles.sin()], 1).repeat(1, 24)
    lessons = tt.toy_lessons(model, [tt.load_task("addition", 10)], 0, tt.CycleOptions())
    trainer = tt.Trainer(
        model,
        lessons,
        recipe=tt.Recipe(method="sft", lr=1e-2, epochs=80, batch_size=100),
    )
    trainer.train()
    trainer.save("model")
    assert (
        tracetune(
            "run",
            f"paper/{name}-cyclic",
            *flags[3:],
            "--task",
            "addition",
            "--model",
            "model",
            "--out",
            "out",
        )
        == 0
    )
    assert len(list(tmp_path.glob("out/*/run.json"))) == 5


def test_the_papers_sae_config_runs(small, tmp_path):
    model = tiny.save("model", num_hidden_layers=21, hidden_size=8)
    flags = [
        "--data",
        "animals",
        "--latents",
        64,
        "--batch_size",
        64,
        "--tokens",
        64,
        "--shards",
        1,
    ]
    assert (
        tracetune(
            "run", "paper/llama2-7b-sae", "--model", model, *flags, "--held_out", 1, "--out", "out"
        )
        == 0
    )
    assert len(list(tmp_path.glob("out/*/sae/cfg.json"))) == 2


def test_the_study_config_runs_and_low_drift_leaves_full_tuning_as_it_is(small, tmp_path):
    flags = ["--mask.data", "pairs.csv", "--rates", 1, "--seeds", 1]
    assert (
        tracetune(
            "run",
            "study",
            "low-drift",
            *small,
            "--model",
            tiny.save("model"),
            *flags,
            "--out",
            "out",
        )
        == 0
    )
    penalties = {"sft": 0, "lora": 1, "ssft": 1, "random": 1}
    assert set(pd.read_csv("out/study/study.csv").method) == {"base", *penalties}
    assert set(pd.read_csv("out/study/leads.csv").against) == {"sft", "lora", "random"}
    trials = [json.loads(p.read_text())["settings"] for p in tmp_path.glob("out/*/*/*0/run.json")]
    assert {trial["arm"]: trial["drift_penalty"] for trial in trials} == penalties


def test_the_steering_demo_runs_and_its_sae_shows_in_a_trace(small, smol, tmp_path):
    flags = ["--limit", 2, "--shots", 2, "--tokens", 128, "--sae.batch_size", 128, "--passes", 2]
    flags += ["--held_out", 1, "--strengths", 1, "--sweep.limit", 4, "--max_new_tokens", 12]
    assert tracetune("run", "steering-demo", *flags, "--out", "out") == 0
    assert "random" in set(pd.read_csv("out/sweep/sweep.csv").direction)
    flags = [
        "--model",
        smol.identity.name,
        "--sae",
        "out/sae",
        "--prompt",
        "The capital of Peru is",
    ]
    assert tracetune("analyze", "backtrace", *flags) == 0
    (trace,) = json.loads((tmp_path / "runs/backtrace/trace.json").read_text())["traces"]
    assert 0 < len(trace["hops"][0]["features"]) <= 16


@pytest.mark.parametrize("name", configs_with("compare"))
def test_a_shipped_config_runs(name, small, tmp_path):
    config = load_config(name)
    family = next((f for mark, f in FAMILIES.items() if mark in config.get("model", "")), "gpt2")
    model = tiny.save(tmp_path / "model", family)
    assert (
        tracetune(
            "run", name, *small, "--model", model, "--heads.data", "pairs.csv", "--out", "out"
        )
        == 0
    )
    assert {path.parent.name for path in tmp_path.glob("out/*/run.json")} == set(stages(config))
    assert (tmp_path / "out" / "report.html").exists()


def test_the_analysis_config_runs(small, smol, tmp_path):
    flags = ["--model", smol.identity.name, "--data", "countries", "--limit", 3, "--shots", 2]
    flags += ["--knockout.random_sets", 1, "--backtrace.limit", 1, "--backtrace.max_hops", 2]
    assert tracetune("run", "analysis", *flags, "--out", "out") == 0
    page = (tmp_path / "out" / "report.html").read_text()
    assert page.index("drawTrace(document") < page.index("Logit lens at the subject")


def test_a_trial_of_the_sweep_runs_and_logs_the_sweeps_metric(small, tmp_path, monkeypatch):
    sweep = yaml.safe_load((ROOT / "configs" / "sweeps" / "ssft.yaml").read_text())
    model = tiny.save(tmp_path / "model", "gemma2")
    (tmp_path / "runs" / "wide-mask").mkdir(parents=True)
    heads = tuple((layer, head) for layer in range(3) for head in range(4))
    tt.Mask(heads, (2, 0)).save("runs/wide-mask/mask.json")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial")
    values = [f"--{name}={spec['values'][0]}" for name, spec in sweep["parameters"].items()]
    assert tracetune(*sweep["command"][2:-1], *values, *small, "--model", model) == 0

    trial = tmp_path / "runs" / "sweep" / "trial"
    assert sweep["metric"]["name"] in json.loads((trial / "run.json").read_text())["metrics"]
    assert tt.Mask.load(trial / "adapter") == tt.Mask(heads[:8], ())


def test_the_dry_run_counts_llama_2_7b_without_weights(tmp_path, capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 32000}
    LlamaConfig(num_hidden_layers=32, num_attention_heads=32, **sizes).save_pretrained(tmp_path)
    flags = ["--config", "paper/llama2-7b-strategyqa", "--model", tmp_path, "--dry_run"]
    assert tracetune("train", "ssft", *flags) == 0
    printed = capsys.readouterr().out
    assert "202,375,168" in printed
    assert "13.5 GB" in printed


def test_a_stage_runs_after_those_that_it_uses():
    order = list(stages(load_config("paper/gemma2-9b-socialiqa")))
    assert order.index("explain") < order.index("train") < order.index("after")
    assert order[-1] == "compare"
