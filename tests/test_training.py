import subprocess
import sys
from dataclasses import replace

import oracles
import pytest
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close

import tracetune as tt
from tracetune.tuning.monitor import Drift

MASK = tt.Mask(((1, 0), (1, 1), (2, 3)), (1,))
LESSONS = tiny.lessons(2, 20, 5, 9)
(TEXT,) = tiny.texts(12, seed=5)
ALL_FAMILIES = [*tiny.FAMILIES, "qwen3_moe"]
EXTRA = {"qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}}


def train(model, mask=MASK, lessons=LESSONS, **recipe):
    trainer = tt.Trainer(model, lessons, mask, tt.Recipe(**{"epochs": 3, "lr": 1e-2, **recipe}))
    return trainer, trainer.train()


def logits(network):
    with torch.no_grad():
        return network(torch.tensor([TEXT])).logits


def tuned_weights(trainer):
    return {name: weight.detach() for name, weight in trainer.backend.trainable.items()}


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_ssft_equals_gradient_masking_and_reloads_in_peft(family, tmp_path):
    model, masked, base = (tiny.model(family, **EXTRA.get(family, {})) for _ in range(3))
    covered = oracles.masked_weights(base, MASK)
    model.network.train(family == "phimoe")  # the trainer must switch its routing noise off
    trainer, losses = train(model)
    expected = oracles.train_with_gradient_masks(masked, LESSONS, covered, 3, 1e-2)
    assert losses == pytest.approx(expected, abs=1e-4)
    trainable = sum(weight.numel() for weight in model.network.parameters() if weight.requires_grad)
    assert trainable == model.tuned_parameters == sum(int(part.sum()) for part in covered.values())

    trainer.save(tmp_path)
    before = {name: weight.clone() for name, weight in base.network.named_parameters()}
    merged = PeftModel.from_pretrained(base.network, tmp_path).merge_and_unload()
    assert_close(logits(merged), logits(model.network), atol=1e-4, rtol=1e-4)
    for name, weight in merged.named_parameters():
        assert torch.equal(weight[~covered[name]], before[name][~covered[name]]), name
        assert not covered[name].any() or not torch.equal(weight, before[name]), name


@pytest.mark.parametrize(
    ("recipe", "mask"),
    [
        ({"mlps": 0}, replace(MASK, mlps=())),
        ({"heads": 0}, replace(MASK, heads=())),
        ({"freeze_kv": True}, MASK),
        ({"weight_decay": 0.1, "epochs": 20}, MASK),
    ],
)
def test_exactly_the_chosen_weights_change(recipe, mask, tmp_path):
    train(tiny.model(), **recipe)[0].save(tmp_path / "adapter")
    base, tuned = tiny.model(), tt.load_model(tiny.save(tmp_path / "model"), tmp_path / "adapter")
    covered = oracles.masked_weights(base, mask, recipe.get("freeze_kv", False))
    for name, weight in tuned.network.named_parameters():
        assert torch.equal(weight != base.network.get_parameter(name), covered[name]), name


def test_the_drift_penalty_equals_a_kl_term_on_the_stock_model():
    model, base, recipe = tiny.model(), tiny.model(), tt.Recipe(lr=1e-2, drift_penalty=3, epochs=3)
    trainer = tt.Trainer(model, LESSONS, MASK, replace(recipe, micro_batch_size=3))
    weights = list(trainer.backend.trainable.values())
    next(steps := trainer.steps())  # until the model has moved, the penalty has no gradient
    for step in (1, 2):
        texts = torch.tensor([branch.tokens for branch in trainer.anchor.branches[4 * step :][:4]])
        before, now = (m.network(texts).logits[:, -32:].log_softmax(-1) for m in (base, model))
        drift = (before.exp() * (before - now)).sum(-1).mean()
        slopes = torch.autograd.grad(oracles.mean_loss(model.network, LESSONS) + 3 * drift, weights)
        norm = float(torch.nn.utils.get_total_norm(slopes))
        assert next(steps)["train/grad_norm"] == pytest.approx(norm, rel=1e-4)
    steps.close()


def test_the_adapter_loads_without_tracetune(tmp_path):
    model = tiny.model("gpt2")
    train(model)[0].save(tmp_path / "adapter")
    program = f"""
import sys, torch, peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained({tiny.save(tmp_path / "base", "gpt2")!r})
tuned = peft.PeftModel.from_pretrained(base, "adapter")
torch.save(tuned(torch.tensor([{TEXT}])).logits, "logits.pt")
assert "tracetune" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "logits.pt"), logits(model.network), atol=1e-4, rtol=1e-4)


def test_no_graph_is_kept_below_the_lowest_tuned_layer():
    model, needs_gradient = tiny.model(), []
    for block in model.blocks:
        block.mlp.register_forward_hook(
            lambda _, args, out: needs_gradient.append(out.requires_grad)
        )
    trainer, _ = train(model, epochs=1)
    assert needs_gradient == [False, True, True]
    moments = sum(state["exp_avg"].numel() for state in trainer.backend.optimizer.state.values())
    assert moments == model.tuned_parameters


@pytest.mark.parametrize(
    "change", [{"micro_batch_size": 1}, {"micro_batch_size": 3}, {"gradient_checkpointing": True}]
)
def test_saving_memory_does_not_change_the_result(change):
    steps = [
        list(tt.Trainer(tiny.model(), LESSONS, MASK, tt.Recipe(lr=1e-2, **recipe)).steps())
        for recipe in ({}, change)
    ]
    for whole, split in zip(*steps, strict=True):
        for name in ("train/loss", "train/grad_norm"):
            assert split[name] == pytest.approx(whole[name], rel=1e-4)


@pytest.mark.parametrize("method", ["ssft", "sft"])
def test_small_updates_of_a_bfloat16_model_accumulate_and_survive_saving(method, tmp_path):
    folder = tiny.save(tmp_path / "model")
    trainer, _ = train(tt.load_model(folder, dtype="bfloat16"), method=method, lr=1e-5, epochs=5)
    trainer.save(tmp_path / "adapter")
    saved = load_file(next((tmp_path / "adapter").glob("*.safetensors")))
    if method == "sft":
        name = "model.layers.1.mlp.down_proj.weight"
        update = saved[name] - tiny.network().get_parameter(name).bfloat16()
    else:
        update = saved["base_model.model.model.layers.1.mlp.down_proj.lora_A.weight"]
        reloaded = tt.load_model(folder, tmp_path / "adapter", dtype="bfloat16")
        assert torch.equal(reloaded.blocks[1].mlp.down_proj.lora_A["default"].weight, update)
    assert update.abs().median() == pytest.approx(5e-5, rel=0.1)


def test_full_fine_tuning_equals_plain_adamw_and_serves_as_an_adapter(tmp_path):
    model, plain = tiny.model("gpt2"), tiny.model("gpt2")
    trainer, losses = train(model, None, method="sft", lr=1e-3)
    everything = {name: 1 for name, _ in plain.network.named_parameters()}
    expected = oracles.train_with_gradient_masks(plain, LESSONS, everything, 3, 1e-3)
    assert losses == pytest.approx(expected, abs=1e-4)
    trainer.save(tmp_path / "adapter")
    reloaded = tt.load_model(tiny.save(tmp_path / "model", "gpt2"), tmp_path / "adapter")
    assert_close(logits(reloaded.network), logits(model.network), atol=1e-4, rtol=1e-4)
    assert reloaded.tuned_parameters == plain.network.num_parameters()


def test_lora_has_about_as_many_parameters_as_the_mask():
    (ssft, _), (lora, losses) = train(tiny.model()), train(tiny.model(), method="lora")
    trainable = sum(weight.numel() for weight in tuned_weights(lora).values())
    assert trainable == lora.model.tuned_parameters
    assert trainable == pytest.approx(ssft.model.tuned_parameters, rel=0.005)
    assert losses[-1] < losses[0]


def test_rates_default_to_the_papers_and_follow_the_schedule():
    def rates(**recipe):
        trainer = tt.Trainer(tiny.model(), LESSONS[:1], MASK, tt.Recipe(**recipe))
        return [step["train/lr"] for step in trainer.steps()]

    assert (rates(), rates(method="sft")) == ([5e-5] * 2, [1e-5] * 2)
    warm = {"lr": 1.0, "epochs": 5, "warmup_steps": 2}
    assert rates(**warm, schedule="linear") == pytest.approx([0.5, 1, 1, 2 / 3, 1 / 3])
    assert rates(**warm, schedule="cosine") == pytest.approx([0.5, 1, 1, 0.75, 0.25])


def test_a_mask_or_an_adapter_for_another_model_is_refused(tmp_path):
    with pytest.raises(tt.InputError, match="The mask came from another model"):
        train(tiny.model(), replace(MASK, model=tiny.model(seed=1).identity))
    train(tiny.model())[0].save(tmp_path / "adapter")
    with pytest.raises(tt.InputError, match="came from another model"):
        tt.load_model(tiny.save(tmp_path / "other", seed=1), tmp_path / "adapter")


def test_training_on_from_an_adapter_keeps_its_selectors_frozen(tmp_path):
    first, _ = train(tiny.model())
    first.save(tmp_path)
    second = tt.Trainer(tiny.model(), LESSONS, MASK, start_from=tmp_path)
    assert_close(tuned_weights(second), tuned_weights(first))
    with pytest.raises(tt.InputError, match="tunes other weights"):
        tt.Trainer(
            tiny.model(),
            LESSONS,
            replace(MASK, heads=((1, 2), (1, 3), (2, 3))),
            start_from=tmp_path,
        )


def test_a_run_stopped_in_its_second_epoch_resumes_to_the_same_weights(tmp_path):
    def trainer(**options):
        recipe = tt.Recipe(epochs=3, batch_size=3, lr=1e-2, checkpoint_every=1, schedule="cosine")
        return tt.Trainer(tiny.model(), LESSONS, MASK, recipe, **options)

    unbroken = trainer()
    losses = unbroken.train()
    for step in trainer(checkpoints=tmp_path).steps():
        if step["train/step"] == 4:
            break
    resumed = trainer(checkpoints=tmp_path)
    assert resumed.train() == losses[3:]
    assert_close(tuned_weights(resumed), tuned_weights(unbroken), atol=0, rtol=0)

    (tmp_path / "step-6" / "state.pt").write_bytes(b"PK")
    with pytest.raises(tt.InputError, match="step-6 is damaged"):
        trainer(checkpoints=tmp_path).resume()


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_state(tmp_path):
    recipe = tt.Recipe(epochs=9, checkpoint_every=1)
    trainer = tt.Trainer(tiny.model(), LESSONS, MASK, recipe, checkpoints=tmp_path)
    with pytest.raises(FloatingPointError, match=r"at step 4\..*step-2"):
        for step in trainer.steps():
            if step["train/step"] == 3:
                next(iter(tuned_weights(trainer).values())).fill_(torch.nan)
    again = tt.Trainer(tiny.model(), LESSONS, MASK, recipe, checkpoints=tmp_path)
    assert again.resume() == 2
    assert all(weight.isfinite().all() for weight in tuned_weights(again).values())


def test_merging_reports_what_it_rounds_away(tmp_path):
    train(tiny.model(), lr=1e-4)[0].save(tmp_path / "adapter")
    errors = [
        tt.export_merged(tiny.model(), tmp_path / "adapter", tmp_path / str(dtype), dtype)
        for dtype in (torch.float32, torch.bfloat16)
    ]
    assert errors[0] == 0
    assert 0.3 < errors[1] <= 1


def test_drift_is_the_kl_divergence_from_the_base_model(tmp_path):
    (tmp_path / "text.txt").write_text("The capital of France\n\n")
    model = tiny.model()
    drift = Drift(model, tmp_path / "text.txt")
    assert drift.measure() == 0
    train(model)
    tokens = tuple(model.tokenizer("The capital of France")["input_ids"])
    base, tuned = (
        torch.distributions.Categorical(logits=oracles.forward(m, tokens)[0].detach())
        for m in (tiny.model(), model)
    )
    assert drift.measure() == pytest.approx(
        float(torch.distributions.kl_divergence(base, tuned).mean()), 1e-3
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_step_computes_the_prefix_once_and_its_gradient_is_exact(family, checkpointing):
    model, plain, rows = tiny.model(family), tiny.model(family), []
    model.network.get_input_embeddings().register_forward_hook(
        lambda _, args, out: rows.append(out.shape[1])
    )
    recipe = {"micro_batch_size": 1, "gradient_checkpointing": checkpointing}
    _, losses = train(model, None, method="sft", lr=1e-3, **recipe)
    everything = {name: 1 for name, _ in plain.network.named_parameters()}
    expected = oracles.train_with_gradient_masks(plain, LESSONS, everything, 3, 1e-3)
    assert losses == pytest.approx(expected, abs=1e-4)
    assert sum(rows) == 3 * (11 + sum(len(tokens) - 11 for tokens, _ in LESSONS))
