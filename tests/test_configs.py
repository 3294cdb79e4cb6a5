"""Every shipped config, on a shrunken model of its family."""

import json

import pytest
import tiny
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


@pytest.mark.parametrize("name", [name for name in shipped() if name != "analysis"])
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
