"""Files of format 1, as its first release wrote them. Never write them again: migrate instead."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
from cli import tracetune

import tracetune as tt
from tracetune.report.page import load_sections

STORED = Path(__file__).parent / "stored" / "format1"
SIZES = {"hidden_size": 8, "head_dim": 2, "intermediate_size": 8}


@pytest.fixture
def here(tmp_path, monkeypatch, wandb_off):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    tiny.save("model", **SIZES)


def test_rankings_still_give_their_mask(here):
    scores = ["--head_scores", "heads", "--mlp_scores", "lens", "--heads", 2]
    assert tracetune("analyze", "mask", "--model", "model", *scores) == 0
    assert tt.Mask.load("runs/mask") == tt.Mask.load("adapter/mask.json")
    again = tt.rank_heads(tt.load_model("model"), tt.Cases.load("heads"))
    assert again.values == pytest.approx(tt.Scores.load("heads").values, abs=1e-6)


def test_an_adapter_still_gives_its_predictions(here):
    model, questions = (
        tt.load_model("model", "adapter", dtype="float32"),
        tt.load_questions("animals", limit=2, shots=0),
    )
    assert tt.evaluate(model, questions, max_new_tokens=6) == tt.Evaluation.load("evaluate")


def test_a_checkpoint_still_resumes(here):
    mask = tt.Mask.load("adapter")
    trainer = tt.Trainer(tt.load_model("model"), tiny.lessons(3), mask, checkpoints="checkpoints")
    assert trainer.resume() == 2
    trained = tt.Trainer(tt.load_model("model"), tiny.lessons(3), mask, start_from="adapter")
    assert all(
        map(
            torch.equal,
            *(each.backend.trainable.values() for each in (trainer, trained)),
            strict=True,
        )
    )


def test_a_run_folder_is_still_recognised_and_protected(here):
    assert (
        tracetune(
            "analyze", "evaluate", "--model", "model", "--data", "elements", "--out", "evaluate"
        )
        == 2
    )
    assert load_sections(Path("evaluate"))[0]["rows"][0][:3] == ["animals", "in", "2"]


def test_an_sae_and_its_checkpoint_still_agree(here):
    model, recipe = tt.load_model("model"), tt.SaeRecipe(latents=8, k=2, held_out=1)
    trainer = tt.SaeTrainer(
        model, ["animals"], ["blocks.1.hook_mlp_out"], recipe, checkpoints="sae-steps"
    )
    assert trainer.resume() == 2
    rows = torch.linspace(-1, 1, 24).view(3, 8)
    torch.testing.assert_close(
        tt.load_sae("sae", model).reconstruct(rows), trainer.learners[0](rows)
    )


def test_a_steering_vector_subspaces_and_measures_still_open(here):
    model, steering, subspaces = (
        tt.load_model("model"),
        tt.Steering.load("."),
        tt.Subspaces.load("."),
    )
    assert steering.model == subspaces.model == model.identity
    assert (steering.layer, steering.strength, steering.relative, steering.where) == (
        1,
        0.5,
        True,
        "all",
    )
    assert steering.direction.equal(torch.eye(8)[3]) and subspaces.output("months").equal(
        torch.eye(8)[:, :2]
    )
    assert tt.Measures.load(".").means() == {"study/generate/animals": 0.5}
