"""The main job on a real model, and what it leaves in the run folder and in W&B."""

import re

import pytest
from cli import leet, logged_steps, records, tracetune

import tracetune as tt

STAGES = ["before", "heads", "lens", "mask", "train", "after", "compare"]
SMALL = ["--limit", 4, "--shots", 2, "--ood", "animals", "--heads.limit", 4, "--train.limit", 4]
SMALL += ["--train.monitor_limit", 1, "--train.batch_size", 2, "--mask.heads", 3]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    assert tracetune("run", "quickstart", "--out", folder, *SMALL) == 0
    return folder


def test_every_stage_leaves_its_files(out):
    expected = {
        "before": ["results.json", "predictions.jsonl"],
        "heads": ["heads.csv", "cases.json"],
        "lens": ["curves.csv", "mlps.csv"],
        "mask": ["mask.json", "random_mask.json"],
        "train": ["adapter", "metrics.jsonl"],
        "compare": ["comparison.csv"],
    }
    for stage, names in expected.items():
        assert set(names) <= {path.name for path in (out / stage).iterdir()}
    assert not list(out.glob("*/unfinished"))
    assert (
        tt.Evaluation.load(out / "after").tuned_parameters
        == tt.Mask.load(out / "mask").about["parameters"]
    )


def test_the_report_is_one_page_that_fetches_nothing(out):
    page = (out / "report.html").read_text()
    assert re.findall(r'<h2 id="(\w+)"', page) == ["compare", *STAGES[:-1]]
    assert "mlp before" in page and "mlp after" in page
    assert not re.search(r"<(script|link|img)[^>]* (src|href)=", page.split("</head>")[1])


def test_each_stage_is_an_offline_wandb_run_in_one_group(out):
    runs = {stage: leet("summary", out / stage) for stage in STAGES}
    assert [(run["name"], run["state"]) for run in runs.values()] == [
        (s, "finished") for s in STAGES
    ]
    assert len({records(out / stage, "run")[0]["run_group"] for stage in STAGES}) == 1
    assert runs["train"]["config"]["batch_size"] == 2
    accuracy = tt.Evaluation.load(out / "after").accuracy().value
    assert runs["after"]["summary"]["eval/id_accuracy"] == accuracy


@pytest.mark.parametrize(
    ("stage", "key", "kind"),
    [
        ("heads", "charts/heads", "plotly-file"),
        ("lens", "charts/lens_object", "plotly-file"),
        ("lens", "charts/lens_answer", "plotly-file"),
        ("train", "charts/lens", "plotly-file"),
        ("after", "tables/predictions", "table-file"),
    ],
)
def test_wandb_has_the_charts_and_tables(out, stage, key, kind):
    assert leet("summary", out / stage)["summary"][key]["_type"] == kind


@pytest.mark.parametrize(("stage", "kind"), [("mask", "mask"), ("train", "adapter")])
def test_wandb_has_the_artifacts(out, stage, kind):
    assert (kind, kind) in [(a["name"], a["type"]) for a in records(out / stage, "artifact")]


@pytest.mark.parametrize(
    "key", ["eval/id_accuracy", "eval/ood_accuracy", "drift/kl", "lens/mlp_preference"]
)
def test_wandb_follows_the_mechanism_on_the_training_steps_axis(out, key):
    assert logged_steps(out / "train", key) == [0, 2]


def test_a_second_run_skips_what_has_not_changed_and_keeps_what_it_replaces(out, capsys):
    def times():
        return [(out / stage / "run.json").stat().st_mtime_ns for stage in STAGES]

    before = times()
    assert tracetune("run", "quickstart", "--out", out, *SMALL) == 0
    assert times() == before
    assert "countries (ID)" in capsys.readouterr().out
    assert tracetune("run", "quickstart", "--out", out, *SMALL, "--train.lr", "1e-3") == 0
    assert [old == new for old, new in zip(before, times(), strict=True)] == [True] * 4 + [
        False
    ] * 3
    assert (out / "train/superseded/1/adapter/adapter_model.safetensors").exists()
