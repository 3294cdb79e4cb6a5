import numpy as np
import oracles
import pytest
import tiny
import torch
from numpy.testing import assert_allclose

import tracetune as tt

METRICS = ["topk", "logit-diff", "prob"]


@pytest.mark.parametrize("effect", ["total", "path", "direct"])
def test_effects_equal_a_pass_per_head(family_model, effect):
    cases = tiny.cases(family_model)
    expected = [oracles.head_effects(family_model, case, effect, METRICS) for case in cases.cases]
    for metric in METRICS:
        scores = tt.rank_heads(family_model, cases, effect, metric)
        assert_allclose(scores.values, [each[metric] for each in expected], atol=1e-5, rtol=1e-4)
    assert abs(expected[0]["logit-diff"]).max() > 1e-3


@pytest.mark.parametrize("effect", ["total", "path", "direct"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_effects_equal_transformer_lens(family, effect, tmp_path):
    from transformer_lens.model_bridge import TransformerBridge

    model = tiny.model(family)
    cases = tiny.cases(model, 1)
    (case,) = cases.cases
    bridge = TransformerBridge.boot_transformers(tiny.save(tmp_path, family), device="cpu")
    prompt = torch.tensor([case.object.tokens])
    logits, clean = bridge.run_with_cache(prompt)
    _, source = bridge.run_with_cache(torch.tensor([case.counterfactual]))
    held = {"total": [], "path": ["attn.hook_z"], "direct": ["attn.hook_z", "hook_mlp_out"]}[effect]
    freeze = [
        (name, lambda _, hook, name=name: clean[name].clone())
        for name in (f"blocks.{layer}.{part}" for layer in range(3) for part in held)
    ]

    expected = np.zeros((3, 4))
    for layer, head in np.ndindex(3, 4):
        name = f"blocks.{layer}.attn.hook_z"

        def patch(z, hook, name=name, head=head):
            z[0, -1, head] = source[name][0, -1, head]
            return z

        patched = bridge.run_with_hooks(prompt, fwd_hooks=[*freeze, (name, patch)])
        runs = (
            oracles.metric("logit-diff", None, x[0, -1], case.object) for x in (logits, patched)
        )
        expected[layer, head] = np.subtract(*runs)
    assert_allclose(tt.rank_heads(model, cases, effect, "logit-diff").mean, expected, atol=1e-4)


def test_a_pair_beside_longer_ones_has_the_effects_that_it_has_alone():
    model = tiny.model("gpt2")
    pairs = [tt.Pair("The capital", "A river"), tt.Pair("The capital of France is " * 5, "So")]
    together, alone = (tt.rank_heads(model, tt.pair_cases(model, p)) for p in (pairs, pairs[:1]))
    assert_allclose(together.values[0], alone.values[0], atol=1e-6)


def test_gpt2_has_the_published_name_movers_and_negative_movers(gpt2):
    names = ["Mary", "John", "Anna", "Tom", "Kate", "Paul", "Lucy", "Mark", "Sarah", "David"]
    story = "When {} and {} went to the {}, {} gave a {} to"
    scenes = [("store", "drink"), ("garden", "ring"), ("school", "book"), ("station", "bag")]
    pairs = []
    for index in range(8):
        receiver, giver, *others = (names[(index + step) % 10] for step in range(5))
        place, thing = scenes[index % 4]
        order = (receiver, giver) if index % 2 else (giver, receiver)
        pairs.append(
            tt.Pair(
                story.format(*order, place, giver, thing),
                story.format(*others[:2], place, others[2], thing),
                f" {receiver}",
                f" {giver}",
            )
        )
    table = tt.rank_heads(gpt2, tt.pair_cases(gpt2, pairs), metric="logit-diff").table()
    ranked = list(zip(table.layer, table["head"], strict=True))
    assert set(ranked[:3]) == {(9, 9), (9, 6), (10, 0)}
    assert set(ranked[-2:]) == {(10, 7), (11, 10)}


def test_the_table_ranks_heads_with_standard_errors(tmp_path):
    model = tiny.model()
    scores = tt.rank_heads(model, tiny.cases(model, 3))
    scores.save(tmp_path)
    table = tt.Scores.load(tmp_path).table()
    assert list(table.columns) == ["layer", "head", "score", "stderr"]
    assert table.score.is_monotonic_decreasing
    best = scores.values[:, table.layer[0], table["head"][0]]
    assert_allclose([table.score[0], table.stderr[0]], [best.mean(), best.std(ddof=1) / 3**0.5])


def test_cases_of_another_model_are_refused():
    with pytest.raises(tt.InputError, match="another model"):
        tt.rank_heads(tiny.model(), tiny.cases(tiny.model(seed=1)))
