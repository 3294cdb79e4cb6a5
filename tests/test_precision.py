"""Analysis is float32-accurate on 16-bit weights, and training and generation use bfloat16."""

import json

import oracles
import pytest
import tiny
import torch
from cli import tracetune, write_questions
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import tracetune as tt
from tracetune.model import precision
from tracetune.model.neurons import Neurons

MASK = tt.Mask(((1, 0), (2, 3)), (1,))
LESSONS = tiny.lessons(2, 20, 5, 9)
(TEXT,) = tiny.texts(12, seed=5)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(autouse=True)
def bfloat16_units(monkeypatch):
    """A processor without them emulates bfloat16, so these tests run on any."""
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: True)


def published(folder, family="llama", stored=torch.bfloat16):
    """As it loads by default, and as a float32 copy."""
    tiny.save(folder, family, stored=stored)
    return tt.load_model(folder), tt.load_model(folder, dtype="float32")


@torch.no_grad()
def logits(model):
    return model.logits(*tt.Engine(model).run([tt.Branch(TEXT, read=(3, -1))]))


def products_in(model):
    seen = set()
    model.blocks[0].mlp.up_proj.register_forward_hook(lambda _, args, out: seen.add(out.dtype))
    return seen


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.RESIDUAL_FAMILIES])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_analysis_equals_that_of_a_float32_copy_and_needs_none(family, stored, tmp_path):
    model, copy = published(tmp_path, family, stored)
    assert_close(logits(model), logits(copy), atol=1e-5, rtol=1e-5)
    assert_close(oracles.forward(model, TEXT)[0], oracles.forward(copy, TEXT)[0], atol=1e-5, rtol=0)
    curves = (tt.lens_curves(m, tiny.cases(m), ["object"]).at["object"] for m in (model, copy))
    assert_close(*curves, atol=1e-6, rtol=0)
    if family != "lfm2":
        effects = (tt.rank_heads(m, tiny.cases(m), "total").values for m in (model, copy))
        assert_close(*effects, atol=1e-5, rtol=0)
    assert len(dict(tt.generate(tt.Engine(model), [TEXT], 3))[0]) == 3
    sizes = [sum(weight.nbytes for weight in m.network.parameters()) for m in (model, copy)]
    assert sizes[0] < 0.52 * sizes[1]


def test_a_real_models_default_ranking_is_its_float32_one():
    model, copy = tt.load_model(SMOL), tt.load_model(SMOL, dtype="float32")
    questions = tt.load_questions("countries", "train", limit=3, shots=1)
    ours, exact = (
        tt.rank_heads(m, tt.question_cases(m, questions, max_new_tokens=12)) for m in (model, copy)
    )
    assert model.blocks[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert_close(ours.values, exact.values, atol=1e-5, rtol=0)


def test_weights_are_never_rounded_whatever_the_config_says(tmp_path):
    tiny.save(tmp_path, stored=torch.bfloat16)
    path, exact = tmp_path / "model.safetensors", tiny.network().state_dict()
    for name in ("model.norm.weight", "model.layers.2.mlp.up_proj.weight"):
        save_file({**load_file(path), name: exact[name]}, path, {"format": "pt"})
        assert tt.load_model(tmp_path).network.get_parameter(name).equal(exact[name])


def test_a_checkpoint_in_several_files_stays_in_bfloat16(tmp_path):
    tiny.network().bfloat16().save_pretrained(tmp_path, max_shard_size="50KB")
    tiny.tokenizer().save_pretrained(tmp_path)
    assert tt.load_model(tmp_path).blocks[0].mlp.up_proj.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("dtype", "units", "analysis", "fast"),
    [
        ("auto", True, torch.float32, torch.bfloat16),
        ("auto", False, torch.float32, torch.float32),
        ("float32", True, torch.float32, torch.float32),
        ("bfloat16", False, torch.bfloat16, torch.bfloat16),
    ],
)
def test_each_work_gets_its_precision(stored, dtype, units, analysis, fast, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: units)
    model = tt.load_model(tiny.save(tmp_path, stored=stored), dtype=dtype)
    seen, engine = products_in(model), tt.Engine(model)
    works = [
        (lambda: list(tt.generate(engine, [TEXT], 2)), fast),
        (lambda: engine.run([tt.Branch(TEXT)]), analysis),
        (lambda: tt.Trainer(model, LESSONS, MASK).train(), fast),
        (lambda: tt.rank_heads(model, tiny.cases(model)), analysis),
    ]
    for work, expected in works:
        seen.clear()
        work()
        assert seen == {expected}
    assert {w.dtype for w in model.network.parameters() if w.requires_grad} == {torch.float32}


def test_an_unknown_dtype_is_refused(tmp_path):
    with pytest.raises(tt.InputError, match="no dtype 'float16'"):
        tt.load_model(tiny.save(tmp_path), dtype="float16")


def test_generating_leaves_no_rounded_prefix_for_analysis(tmp_path):
    model, copy = published(tmp_path)
    engine, texts = tt.Engine(model), tiny.texts(2, 3, prefix=9)
    list(tt.generate(engine, texts, 2))
    ours, exact = (e.run(map(tt.Branch, texts))[0] for e in (engine, tt.Engine(copy)))
    assert_close(ours, exact, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "qwen3_moe"])
def test_default_training_follows_float32s_and_its_adapter_loses_nothing(family, tmp_path):
    model, copy = published(tmp_path / "model", family)
    before, recipe = logits(model), tt.Recipe(epochs=4, lr=2e-5, micro_batch_size=2)
    trainers = [tt.Trainer(m, LESSONS, MASK, recipe) for m in (model, copy)]
    assert trainers[0].train() == pytest.approx(trainers[1].train(), 0.03)
    trainers[0].save(tmp_path / "adapter")
    ours, merged = (
        tt.load_model(tmp_path / "model", tmp_path / "adapter", dtype=d)
        for d in ("auto", "float32")
    )
    change = logits(merged) - before
    for tuned in (model, ours):
        assert (logits(tuned) - logits(merged)).norm() < 0.01 * change.norm()
    assert_close(Neurons(ours, 1).vectors, Neurons(merged, 1).vectors)
    assert len(dict(tt.generate(tt.Engine(ours), [TEXT], 3))[0]) == 3


def test_a_whole_tuned_model_is_not_rounded_to_its_bases_type(tmp_path):
    model, _ = published(tmp_path / "model")
    trainer = tt.Trainer(model, LESSONS, recipe=tt.Recipe(method="sft"))
    trainer.train()
    trainer.save(tmp_path / "whole")
    assert_close(logits(tt.load_model(tmp_path / "model", tmp_path / "whole")), logits(model))


def test_an_adapter_is_not_merged_into_float32_weights_that_products_would_round_back(tmp_path):
    tiny.network().bfloat16().float().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    tt.Trainer(tt.load_model(tmp_path / "model"), LESSONS, MASK).save(tmp_path / "adapter")
    tuned = tt.load_model(tmp_path / "model", tmp_path / "adapter")
    assert hasattr(tuned.blocks[1].mlp.up_proj, "lora_A")


@pytest.mark.parametrize(
    ("words", "used"),
    [
        ("analyze evaluate", {"generation": "bfloat16"}),
        ("analyze evaluate --dtype float32", {"generation": "float32"}),
        ("analyze evaluate --scoring likelihood", {"analysis": "float32"}),
        ("train ssft --mask mask.json --monitor_every 0 --merge", {"training": "bfloat16"}),
    ],
)
def test_a_run_records_its_precision(words, used, tmp_path, monkeypatch, wandb_off):
    monkeypatch.chdir(tmp_path)
    MASK.save("mask.json")
    flags = ["--model", tiny.save("model", stored=torch.bfloat16), "--max_new_tokens", 2]
    flags += ["--data", write_questions(tmp_path / "q.jsonl", 2), "--shots", 0, "--out", "out"]
    assert tracetune(*words.split(), *flags) == 0
    assert json.loads((tmp_path / "out/run.json").read_text())["precision"] == used
    if "--merge" in words:
        merged, adapted = tt.load_model("out/merged"), tt.load_model("model", "out/adapter")
        assert_close(logits(merged), logits(adapted), atol=1e-4, rtol=0)
