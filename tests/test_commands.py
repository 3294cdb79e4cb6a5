import csv
import json
import sys

import pandas as pd
import pytest
import tiny
import yaml
from cli import ROOT, finish, start, tracetune, write_questions

import tracetune as tt
from tracetune.commands import COMMANDS, parse_settings, script
from tracetune.report.run import locked
from tracetune.settings import RunSettings


@pytest.fixture
def here(tmp_path, monkeypatch, wandb_off):
    monkeypatch.chdir(tmp_path)
    tiny.save("model")
    write_questions(tmp_path / "questions.jsonl", 5)
    (tmp_path / "pairs.csv").write_text(
        "prompt,counterfactual\nThe capital is,A river is\nIs it May,Is it June or\nSo the,Of\n"
    )
    return tmp_path


HEADS = ["analyze", "heads", "--model", "model", "--data", "pairs.csv", "--out", "heads"]


def test_each_step_as_a_command_of_its_own(here):
    model = ["--model", "model"]
    asked = [*model, "--data", "questions.jsonl", "--shots", 1, "--max_new_tokens", 3]
    assert tracetune(*HEADS, "--effect", "total", "--metric", "prob") == 0
    assert tracetune("analyze", "lens", *model, "--data", "pairs.csv") == 0
    scores = ["--head_scores", "heads", "--mlp_scores", "runs/lens"]
    assert tracetune("analyze", "mask", *model, *scores, "--heads", 3) == 0
    assert tracetune("train", "ssft", *asked, "--mask", "runs/mask", "--merge") == 0
    assert tracetune("analyze", "evaluate", *asked, "--out", "=base") == 0
    assert tracetune("analyze", "evaluate", *asked, "--adapter", "runs/ssft/adapter") == 0
    assert tracetune("analyze", "compare", "--runs", "=base", "runs/evaluate") == 0

    heads, mask = (
        pd.read_csv("heads/heads.csv"),
        json.loads((here / "runs/mask/mask.json").read_text()),
    )
    assert mask["heads"] == heads[["layer", "head"]].head(3).to_numpy().tolist()
    assert mask["scores"]["heads"]["effect"] == "total"
    assert list(pd.read_csv("runs/lens/mlps.csv").columns[:2]) == ["layer", "score"]
    assert tt.load_model("runs/ssft/merged").identity.family == "llama"
    with (here / "runs/compare/comparison.csv").open() as file:
        rows = [(row["run"], int(row["tuned_parameters"])) for row in csv.DictReader(file)]
    assert rows == [("'=base", 0), ("evaluate", mask["parameters"])]


def test_a_mask_can_be_made_from_the_data_alone(here):
    assert tracetune("analyze", "mask", "--model", "model", "--data", "pairs.csv") == 0
    mask = tt.Mask.load("runs/mask")
    assert (len(mask.heads), len(mask.mlps)) == (12, 1)
    assert "fewer than 32 heads" in mask.about["notes"][-1]


def test_a_finished_run_is_never_overwritten_unasked(here, capsys):
    tracetune(*HEADS)
    first = (here / "heads/heads.csv").stat().st_mtime_ns
    assert tracetune(*HEADS) == 0
    assert tracetune(*HEADS, "--effect", "total") == 2
    assert "with another effect" in capsys.readouterr().err
    (here / "pairs.csv").write_text("prompt,counterfactual\nA,B\n")
    assert tracetune(*HEADS) == 2
    assert (here / "heads/heads.csv").stat().st_mtime_ns == first
    assert tracetune(*HEADS, "--overwrite") == 0
    assert len(tt.Scores.load("heads")) == 1


def test_a_run_that_fails_leaves_the_old_results_and_the_users_files(here):
    def run(text, **settings):
        with tt.open_run("analyze heads", RunSettings(out="out", **settings)) as run:
            run.save(lambda path: path.write_text(text), "result.txt")
            assert text != "broken"

    (here / "out").mkdir()
    (here / "out/result.txt").write_text("the user's")
    run("first")
    with pytest.raises(AssertionError):
        run("broken", seed=1, overwrite=True)
    assert (here / "out/result.txt").read_text() == "first"
    assert (here / "out/superseded/1/result.txt").read_text() == "the user's"


def test_two_runs_cannot_share_a_folder(here, capsys):
    with locked(here / "heads"):
        assert tracetune(*HEADS) == 2
    assert "Another run is writing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*HEADS, "--efect", "total"], "--efect"),
        ([*HEADS, "--effect", "all"], "path"),
        ([*HEADS, "--limit", 0], "--limit is 0. Give a number above 0"),
        ([*HEADS, "--data", "nothing.csv", "--model", "absent"], "'nothing.csv' is not a file"),
        ([*HEADS, "--adapter", "model"], "no adapter_config.json"),
        ([*HEADS, "--config", "nothing.yaml"], "no config 'nothing.yaml'"),
        ([*HEADS, "--device", "abacus"], "no device 'abacus'"),
        (["analyze", "heads"], "model"),
        (["analyze", "tails"], "no command 'analyze tails'"),
        (["train", "ssft", "--model", "model", "--data", "questions.jsonl"], "needs a --mask"),
        (["run", "quickstart", "--modle", "model"], "No stage takes the setting 'modle'"),
        (["run", "quickstart", "--train.lr", "fast"], "lr"),
        (["run", "quickstart", "--trian.lr", "1"], "'trian' has no `command`"),
    ],
)
def test_bad_input_exits_with_status_2_and_names_its_cause(here, capsys, words, message):
    assert tracetune(*words) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train", "ssft", "--mask", "wide.json"], "heads 0 to 3"),
        (["train", "ssft", "--method", "sft", "--drift_penalty", 1], "is for ssft and lora"),
        (["train", "ssft", "--mask", "cut.json"], "not valid JSON"),
        (["analyze", "knockout", "--mask", "wide.json"], "heads 0 to 3"),
        (["analyze", "evaluate", "--max_new_tokens", 2000], "does not fit the 2048-token context"),
        (["analyze", "backtrace", "--max_new_tokens", 2000], "does not fit"),
        (["analyze", "knockout", "--mask", "other.json"], "came from another model"),
        (["analyze", "features", "--sae", "absent"], "has no cfg.json"),
        (["steer", "sweep", "--sae", "narrow"], "reads 8 dimensions"),
        (["analyze", "evaluate", "--data", "empty.csv"], "has no rows"),
        (["analyze", "evaluate", "--model", "./absent"], "hf auth login"),
        (["analyze", "evaluate"], "Cannot load the model"),
    ],
)
def test_bad_input_shows_before_the_weights_are_read(here, capsys, words, message):
    (here / "model" / "model.safetensors").write_bytes(b"cut short")
    (here / "wide.json").write_text('{"format": 1, "heads": [[0, 4]], "mlps": []}')
    (here / "cut.json").write_text('{"format": 1, "heads": [[0,')
    (here / "empty.csv").touch()
    tt.Mask((), (0,), tiny.model("gpt2").identity).save("other.json")
    tiny.sae(here / "narrow", tiny.model(hidden_size=8))
    assert tracetune(*words[:2], "--model", "model", "--data", "questions.jsonl", *words[2:]) == 2
    assert message in capsys.readouterr().err


def test_flags_override_a_config_and_printing_it_gives_the_same_settings(here, capsys):
    (here / "base.yaml").write_text("model: model\ndata: countries\nlr: 1e-4\nood: animals\n")
    (here / "mine.yaml").write_text("extends: base.yaml\nepochs: 5\n")
    flags = ["--epochs", "7", "--config", "mine.yaml", "--merge"]
    settings = parse_settings(script("train ssft"), flags)
    assert (settings.lr, settings.epochs, settings.ood, settings.merge) == (
        1e-4,
        7,
        ("animals",),
        True,
    )
    assert tracetune("train", "ssft", *flags, "--print_config") == 0
    (here / "printed.yaml").write_text(capsys.readouterr().out)
    assert parse_settings(script("train ssft"), ["--config", "printed.yaml"]) == settings


@pytest.mark.parametrize("text", ["no", "Q: why?", "1e3", "[a]", " two  spaces "])
def test_a_prompt_stays_text(text):
    assert (
        parse_settings(script("analyze backtrace"), ["--model", "m", "--prompt", text]).prompt
        == text
    )


def test_help_imports_no_torch():
    program = f"""
import contextlib, sys
from tracetune.cli import main
for command in ["", "run", *{COMMANDS}]:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
assert "torch" not in sys.modules
"""
    assert (
        finish(start(sys.executable, "-c", program)).count("usage: tracetune") == len(COMMANDS) + 2
    )


def test_a_script_runs_by_its_path_also_when_copied_and_changed(here):
    source = (ROOT / "analyze" / "heads.py").read_text()
    (here / "mine.py").write_text(source.replace('= "path"', '= "direct"'))
    assert "usage: tracetune analyze heads" in finish(
        start(sys.executable, ROOT / "analyze" / "heads.py", "--help")
    )
    assert "effect: direct" in finish(
        start(sys.executable, "mine.py", *HEADS[2:], "--print_config")
    )


def test_a_chains_flags_override_its_stages_and_a_stages_flags_override_those(here, capsys):
    (here / "more.yaml").write_text("shots: 1")
    flags = [
        "--limit",
        5,
        "--train.limit",
        9,
        "--adapter",
        "mine",
        "--ood",
        "--config",
        "more.yaml",
    ]
    assert tracetune("run", "quickstart", *flags, "--print_config") == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert [config["stages"][stage]["limit"] for stage in ("heads", "train")] == ["5", "9"]
    assert config["stages"]["after"]["adapter"] == "stage:train/adapter"
    assert (config["ood"], config["shots"], config["data"]) == ([], 1, "countries")
