"""Each fast kernel against the stock operation, in values and gradients."""

import oracles
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import tracetune as tt
from tracetune.engine import attention
from tracetune.model import linear as products
from tracetune.model.kernels import Kernels, replaced
from tracetune.model.linear import batched_linear, can_pack, linear, packed
from tracetune.model.norm import fused_rms_norm
from tracetune.model.tokens import shared_length

TYPES = [torch.float32, torch.bfloat16, torch.float16]
WIDE = {"hidden_size": 256, "intermediate_size": 320}
"""Large enough for oneDNN to take the products."""


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def error(actual, expected):
    return float((actual.double() - expected).norm() / (expected.norm() + 1e-30))


@given(
    st.sampled_from([(), (0,), (1,), (1, 7), (3, 40)]),
    st.sampled_from([(6, 8), (300, 256)]),
    st.sampled_from(TYPES[:2]),
    st.sampled_from(TYPES),
    st.tuples(*[st.booleans()] * 3),
)
def test_a_product_equals_the_stock_one_in_float64(rows, shape, dtype, stored, switches):
    transposed, has_bias, has_update = switches
    weight = randn(*shape[::-1]).T if transposed else randn(*shape)
    given = [randn(*rows, shape[1], seed=1).to(dtype), weight.to(stored)]
    given += [randn(shape[0], seed=2) * has_bias, randn(*rows, shape[0]).to(dtype) * has_update]
    ours, exact = (
        [x.to(t or x.dtype, copy=True).requires_grad_() for x in given]
        for t in (None, torch.double)
    )
    used = [True, True, has_bias, has_update]
    actual = linear(*(x if use else None for x, use in zip(ours, used, strict=True)))
    expected = nn.functional.linear(*exact[:3]) + exact[3]
    tolerance = 1e-6 if dtype == torch.float32 else 1e-2
    assert actual.dtype == dtype and error(actual.detach(), expected.detach()) < tolerance

    upstream = randn(*expected.shape, seed=3).to(dtype)
    actual.mul_(1).backward(upstream)  # OLMo clips its queries in place
    expected.backward(upstream.double())
    for own, other, use in zip(ours, exact, used, strict=True):
        assert not use or error(own.grad, other.grad) < max(tolerance, torch.finfo(own.dtype).eps)


@pytest.mark.parametrize("dtype", TYPES[:2])
@torch.no_grad()
def test_packed_weights_give_the_same_product(dtype):
    weight, rows, update = randn(256, 300).T, randn(1, 5, 256).to(dtype), randn(1, 5, 300).to(dtype)
    if not can_pack(weight, dtype):
        pytest.skip("oneDNN has no kernel for this processor")
    for terms in [(), (randn(300),), (randn(300), update)]:
        ours, expected = linear(rows, packed(weight, dtype), *terms), linear(rows, weight, *terms)
        assert error(ours, expected.double()) < 10 * torch.finfo(dtype).eps


def test_without_onednn_the_product_is_the_same(monkeypatch):
    rows, weight = randn(9, 256), randn(300, 256).bfloat16()
    expected = linear(rows, weight)
    monkeypatch.setattr(products, "has_onednn", lambda *types: False)
    monkeypatch.setattr(products, "_onednn", None)
    assert error(linear(rows, weight), expected.double()) < 1e-6


def test_a_batch_of_products_equals_matmul():
    rows, weights = randn(3, 300, 64), randn(3, 280, 64, seed=1)
    scores = batched_linear(rows, weights)
    assert error(scores, rows.double() @ weights.double().mT) < 1e-6
    assert error(batched_linear(scores, weights.mT), scores.double() @ weights.double()) < 1e-6


@pytest.mark.parametrize("bias", [None, torch.zeros(300)])
def test_an_update_below_the_rounding_of_a_bfloat16_product_is_kept_on_average(bias):
    rows, weight = randn(500, 256).bfloat16(), randn(300, 256, seed=1).bfloat16()
    plain = linear(rows, weight, bias)
    update = plain * 1e-3
    assert (plain + update).equal(plain)
    change = linear(rows, weight, bias, update).float() - plain.float()
    assert float((change * update).sum() / update.float().square().sum()) == pytest.approx(1, 0.05)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3", "olmo2"])
@pytest.mark.parametrize("size", [1e-3, 100])
def test_the_fused_norm_equals_the_familys_own(family, size):
    norm = tiny.network(family).model.norm
    rows, upstream = (size * randn(2, 5, 48)).requires_grad_(), randn(2, 5, 48, seed=1)
    ours, stock = fused_rms_norm(norm)(rows), norm(rows)
    assert_close(ours, stock)
    gradients = [torch.autograd.grad(output, rows, upstream)[0] for output in (ours, stock)]
    assert error(*gradients) < 1e-5


def test_a_norm_that_learns_or_that_differs_keeps_its_own_forward():
    norm = tiny.network().model.norm

    class CentredRMSNorm(type(norm)):
        def forward(self, rows):
            return super().forward(rows - rows.mean(-1, keepdim=True) / 2)

    assert fused_rms_norm(CentredRMSNorm(48).requires_grad_(False)) is None
    assert fused_rms_norm(norm.requires_grad_()) is None


def test_copies_of_weights_stay_within_their_memory_and_leave_the_model_as_it_was():
    mlp, rows = tiny.network(**WIDE).model.layers[0].mlp, randn(4, 256)
    kernels = Kernels(torch.bfloat16, memory=2 * 256 * 320 * 2)
    with torch.autocast("cpu", torch.bfloat16), replaced(kernels.of(mlp)):
        ours = mlp(rows)
    assert ["weight" in kernel.keywords for kernel in kernels.of(mlp).values()] == [1, 1, 0]
    assert mlp(rows).dtype == torch.float32 and error(ours, mlp(rows).double()) < 0.02


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_wide_model_decodes_with_packed_weights_as_the_stock_one_does(family):
    model, texts = tiny.model(family, **WIDE), tiny.texts(*[2, 4] * 2, prefix=5)
    replies = dict(tt.generate(tt.Engine(model), texts, 256, lambda _, reply: len(reply) == 4))
    assert replies == {i: oracles.steered(model, tt.Prompt(t), 4) for i, t in enumerate(texts)}


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_fused_attention_for_long_texts_gives_the_same_training(family, monkeypatch):
    def losses():
        recipe = tt.Recipe(method="sft", lr=1e-3, epochs=3)
        return tt.Trainer(tiny.model(family), tiny.lessons(20, 25, prefix=30), None, recipe).train()

    expected = losses()
    monkeypatch.setattr(attention, "_MOST_KEPT_KEYS", 0)
    assert losses() == pytest.approx(expected, 1e-5)


@given(st.lists(st.lists(st.integers(0, 1), max_size=5), min_size=1, max_size=4))
def test_the_shared_length_is_that_of_the_longest_common_prefix(texts):
    lengths = range(min(map(len, texts)) + 1)
    expected = max(n for n in lengths if all(text[:n] == texts[0][:n] for text in texts))
    assert shared_length(*texts) == expected
