"""Edits during decoding, mixers other than attention, and paused texts."""

import oracles
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_engine import CLOSE, assert_equals_solo_runs, edited_branches
from torch.testing import assert_close

import tracetune as tt
from tracetune.engine.likelihood import log_likelihoods, scored
from tracetune.engine.paused import Paused

MODELS = {family: tiny.model(family) for family in ("llama", "gemma2", "gpt2", "lfm2")}
VECTORS = torch.randn(3, 48, generator=torch.Generator().manual_seed(0))


def nudge(layer, size=1.0, position=-1, kind="resid_post"):
    return tt.Edit(tt.Site(kind, layer), size * VECTORS[layer], position, combine=torch.add)


def assert_equals_uncached(engine, prompts, length=5):
    replies = dict(tt.generate(engine, prompts, length))
    assert replies == {i: oracles.steered(engine.model, p, length) for i, p in enumerate(prompts)}
    return replies


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("length", [1, 9])
def test_steering_the_prompt_the_reply_or_both_equals_uncached_decoding(family, length):
    (text,) = tiny.texts(length)
    prompts = [tt.Prompt(text)]
    for size in (0.01, 0.02, 8):
        everywhere = tuple(nudge(1, size, at) for at in range(length))
        ongoing = (nudge(1, size),)
        prompts += [
            tt.Prompt(text, *e) for e in [(everywhere,), ((), ongoing), (everywhere, ongoing)]
        ]
    assert len(set(assert_equals_uncached(tt.Engine(MODELS[family]), prompts).values())) > 2


@st.composite
def steered_prompts(draw):
    tokens = tuple(draw(st.lists(st.integers(5, 6), min_size=1, max_size=3)))
    edits = st.builds(
        nudge,
        st.integers(0, 2),
        st.sampled_from([0.01, 3.0]),
        st.integers(-len(tokens), len(tokens) - 1),
        st.sampled_from(["resid_post", "mlp_out"]),
    )
    return tt.Prompt(tokens, *(tuple(draw(st.lists(edits, max_size=2))) for _ in range(2)))


@given(
    st.sampled_from(list(MODELS)),
    st.lists(steered_prompts(), min_size=1, max_size=6),
    st.sampled_from([1, 5, 1000]),
)
def test_any_steered_prompts_decode_as_they_do_alone(family, prompts, rows):
    assert_equals_uncached(tt.Engine(MODELS[family], rows=rows), prompts, 3)


def test_texts_that_say_the_same_share_the_blocks_below_their_edits():
    model, rows = tiny.model(), []
    model.blocks[0].mlp.register_forward_hook(lambda _, args, out: rows.append(out.shape[1]))
    prompts = [tt.Prompt((5, 6, 7), (nudge(1, 1e-4 * size),)) for size in range(20)]
    assert len(set(dict(tt.generate(tt.Engine(model), prompts, 4)).values())) == 1
    assert rows == [3, 1, 1, 1]


@given(st.lists(edited_branches(), min_size=1, max_size=5), st.sampled_from([1, 1000]))
def test_branches_through_convolutions_equal_their_solo_runs(branches, rows):
    branches = [
        tt.Branch(b.tokens, tuple(e for e in b.edits if e.site.kind != "z"), b.read)
        for b in branches
    ]
    assert_equals_solo_runs(tt.Engine(MODELS["lfm2"], rows=rows), branches)


def test_the_heads_of_a_convolution_are_refused():
    with pytest.raises(tt.InputError, match="convolution in place of heads"):
        tt.rank_heads(MODELS["lfm2"], tiny.cases(MODELS["lfm2"]))


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("depth", [0, 1, 3])
def test_paused_texts_give_the_values_and_gradients_of_whole_runs(family, depth):
    model, texts = MODELS[family], [*tiny.texts(1, 3, 3, 6, prefix=4), (9,)]
    paused, vector = Paused(tt.Engine(model, rows=6), texts, depth), VECTORS[0].clone()
    site = tt.Site("attn_out", depth) if depth < 3 else tt.Site("resid_post", 2)
    edit = tt.Edit(site, vector.requires_grad_(), combine=torch.add)
    branches = [tt.Branch(texts[index], (edit,)) for index in (3, 0, 3, 4, 1)]
    ours = model.logits(paused.run(branches))
    naive = torch.stack([oracles.branch(model, branch)[0][-1] for branch in branches])
    assert_close(ours, naive, **CLOSE)
    gradients = (torch.autograd.grad(logits[:, 7].sum(), vector) for logits in (ours, naive))
    assert_close(*gradients, **CLOSE)


def test_log_likelihoods_equal_those_of_the_stock_model():
    model, texts = MODELS["gemma2"], tiny.texts(2, 300, 5, prefix=6)
    found = log_likelihoods(tt.Engine(model), (scored(text, 6) for text in texts))
    for text, values in zip(texts, found, strict=True):
        table = oracles.forward(model, text)[0].log_softmax(-1)
        assert_close(values, table[range(5, len(text) - 1), list(text[6:])], **CLOSE)
