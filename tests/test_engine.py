import oracles
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tracetune.engine.branch import SITE_KINDS, Branch, Edit, Site, Source
from tracetune.engine.check import check_model
from tracetune.engine.decoding import generate
from tracetune.engine.engine import Engine
from tracetune.errors import InputError

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
MODELS = {family: tiny.model(family) for family in ("llama", "gemma2", "gpt2")}


@torch.no_grad()
def assert_equals_solo_runs(engine, branches, frozen="nothing"):
    sites = oracles.all_sites(engine.model)
    for branch, readings in zip(branches, engine.stream(branches, sites, frozen), strict=True):
        logits, seen = oracles.branch(engine.model, branch, frozen)
        for site, reading in zip(sites, readings, strict=True):
            assert_close(reading, seen[site][list(branch.read)], **CLOSE)
        assert_close(engine.model.logits(readings[-1]), logits[list(branch.read)], **CLOSE)


def test_each_family_passes_the_load_check(family_model):
    assert check_model(family_model) is None


@pytest.mark.parametrize("prefix", [0, 12])
def test_a_text_beside_longer_ones_reads_as_it_does_alone(family_model, prefix):
    branches = [Branch(text, read=(0, -1)) for text in tiny.texts(1, 5, 40, prefix=prefix)]
    assert_equals_solo_runs(Engine(family_model), branches)
    assert_equals_solo_runs(Engine(family_model), [Branch(branch.tokens) for branch in branches])


def test_long_texts_are_cut_into_tiles_without_changing_them():
    texts = tiny.texts(3, 600, prefix=300)
    edit = Edit(Site("mlp_out", 1), position=310)
    branches = [Branch(texts[0]), Branch(texts[1]), Branch(texts[1], (edit,))]
    assert_equals_solo_runs(Engine(MODELS["llama"]), branches)


@st.composite
def edited_branches(draw):
    # Three tokens make texts share prefixes of every length.
    texts = st.lists(st.integers(5, 7), min_size=1, max_size=7).map(tuple)
    tokens = draw(texts)
    read = draw(st.lists(st.integers(0, len(tokens) - 1), min_size=1, max_size=2))
    edits = []
    for _ in range(draw(st.integers(0, 3))):
        site = Site(draw(st.sampled_from(SITE_KINDS)), draw(st.integers(0, 2)))
        edits.append(
            Edit(
                site,
                draw(st.none() | texts.map(Source)),
                position=draw(st.integers(0, max(read))),
                head=draw(st.none() | st.integers(0, 3)) if site.kind == "z" else None,
                **draw(st.sampled_from([{}, {"combine": torch.add}])),
            )
        )
    return Branch(tokens, tuple(edits), tuple(read))


@given(
    st.sampled_from(list(MODELS)),
    st.lists(edited_branches(), min_size=1, max_size=5),
    st.sampled_from(["nothing", "heads", "heads and mlps"]),
    st.sampled_from([1, 6, 1000]),
)
def test_any_edited_branches_equal_their_solo_runs(family, branches, frozen, rows):
    assert_equals_solo_runs(Engine(MODELS[family], rows=rows), branches, frozen)


def test_long_texts_with_many_branches_each_are_computed_once():
    model, rows = tiny.model(), []
    model.blocks[0].mlp.register_forward_hook(lambda _, args, out: rows.append(out.shape[1]))
    edit, texts = Edit(Site("mlp_out", 2)), tiny.texts(*[30] * 4)
    Engine(model, rows=64).run(Branch(text, (edit,)) for text in texts for _ in range(10))
    assert sum(rows) == 4 * 30


def test_a_prefix_is_computed_once_across_passes_and_calls():
    model, rows = tiny.model(), []
    model.blocks[0].mlp.register_forward_hook(lambda _, args, out: rows.append(out.shape[1]))
    texts = tiny.texts(*[5] * 8, prefix=100)
    engine = Engine(model, rows=108)
    engine.run(map(Branch, texts[:4]))
    engine.run(map(Branch, texts[4:]))
    assert len(rows) == 3
    assert sum(rows) == 100 + 8 * 5


@torch.no_grad()
def test_a_branch_runs_from_its_first_edit_to_its_last_reading():
    model, rows = tiny.model(), []
    for block in model.blocks:
        block.mlp.register_forward_hook(lambda _, args, out: rows.append(out.shape[1]))
    (text,) = tiny.texts(10)
    branch = Branch(text, (Edit(Site("z", 1), position=5),), read=(7,))
    Engine(model).run([branch], [Site("mlp_out", 1)])
    assert rows == [8, 8 + 3]


@torch.no_grad()
def test_a_shallow_prefix_is_not_used_for_a_deeper_pass():
    engine, branches = Engine(MODELS["llama"]), list(map(Branch, tiny.texts(2, 3, prefix=6)))
    engine.run(branches, [Site("resid_post", 0)])
    assert_equals_solo_runs(engine, branches)


@torch.no_grad()
def test_zeroing_a_head_equals_zeroing_its_output_weights(family_model):
    (text,) = tiny.texts(6)
    edits = tuple(Edit(Site("z", 1), position=at, head=2) for at in range(6))
    (final,) = Engine(family_model).run([Branch(text, edits)])

    other, width = tiny.model(family_model.anatomy.family), family_model.anatomy.head_width
    weight = other.blocks[1].get_submodule(other.anatomy.output).weight
    (weight if other.anatomy.family == "gpt2" else weight.T)[2 * width : 3 * width] = 0
    assert_close(family_model.logits(final)[0], oracles.forward(other, text)[0][-1], **CLOSE)


def test_an_exception_inside_an_edit_leaves_the_model_as_it_was():
    def fail(old, value):
        raise ZeroDivisionError

    model = tiny.model()
    branch = Branch((4, 5, 6), (Edit(Site("mlp_out", 1), combine=fail),))
    with pytest.raises(ZeroDivisionError):
        Engine(model).run([branch], frozen="heads")
    for module in model.network.modules():
        assert not module._forward_hooks and not module._forward_pre_hooks
        assert "forward" not in vars(module)
    assert model.network.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (Branch((4, 5), read=(2,)), "outside a text of 2"),
        (Branch((4, 5), (Edit(Site("z", 3)),)), "layers are 0 to 2"),
        (Branch((4, 5), (Edit(Site("z", 0), head=4),)), "heads 0 to 3"),
        (Branch((4, 5), (Edit(Site("z", 0)),), read=(0,)), "would do nothing"),
        (Branch((4,) * 2049), "2048-token context"),
    ],
)
def test_impossible_branches_are_refused(branch, message):
    with pytest.raises(InputError, match=message):
        Engine(MODELS["llama"]).run([branch])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients_through_a_shared_prefix_equal_unshared_ones(family_model, checkpointing):
    model = tiny.model(family_model.anatomy.family)
    weights = [weight.requires_grad_() for weight in model.blocks.parameters()]
    texts = tiny.texts(2, 5, 20, prefix=9)
    engine = Engine(model, checkpointing=checkpointing)
    (final,) = engine.run(Branch(text, read=(-2, -1)) for text in texts)
    shared = torch.autograd.grad(model.logits(final).logsumexp(-1).sum(), weights)
    loss = sum(oracles.forward(model, text)[0][-2:].logsumexp(-1).sum() for text in texts)
    assert_close(shared, torch.autograd.grad(loss, weights), **CLOSE)
    assert shared[0].abs().max() > 1e-3


@pytest.mark.parametrize("limits", [{}, {"rows": 7}, {"memory": 1, "rows": 50}])
def test_generation_equals_an_uncached_argmax_loop(family_model, limits):
    def finished(reply):
        return reply[-1] % 5 == 0

    prompts = tiny.texts(1, 4, 18, prefix=8)
    prompts += [prompts[1], prompts[1][:-1], prompts[0][:1]]
    replies = dict(generate(Engine(family_model, **limits), prompts, 7, lambda _, r: finished(r)))
    expected = [oracles.generate(family_model, prompt, 7, finished) for prompt in prompts]
    assert replies == dict(enumerate(expected))
