import pytest
import tiny
import torch

import tracetune as tt


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.RESIDUAL_FAMILIES, "qwen2", "olmo2"])
def test_a_family_loads_from_a_folder(family, tmp_path):
    model = tt.load_model(tiny.save(tmp_path, family))
    assert (model.anatomy.family, model.anatomy.layers, model.anatomy.heads) == (family, 3, 4)
    assert not model.network.training


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("mamba", {}, "not every block"),
        ("gptj", {"rotary_dim": 4}, "cannot share a prefix"),
        ("granite", {"residual_multiplier": 0.5}, "do not sum to the residual stream"),
        ("cohere", {"logit_scale": 0.5}, "does not reproduce its logits"),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 16}, "further term"),
    ],
)
def test_a_family_that_would_give_wrong_results_is_refused_by_name(
    family, changes, reason, tmp_path
):
    with pytest.raises(tt.InputError, match=f"'{family}' is not supported.*{reason}"):
        tt.load_model(tiny.save(tmp_path, family, **changes))


def test_identity_follows_the_weights_and_not_the_folder_or_precision(tmp_path):
    first = tt.load_model(tiny.save(tmp_path / "a"))
    assert tt.load_model(tiny.save(tmp_path / "b"), dtype="bfloat16").identity == first.identity
    assert tiny.model(seed=1).identity != first.identity


def test_a_checkpoint_without_its_head_is_refused(tmp_path):
    tiny.network().model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(tt.InputError, match="lacks weights such as lm_head"):
        tt.load_model(tmp_path)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(tt.InputError, match="Cannot load the model"):
        tt.load_model(tmp_path)


def test_heads_are_as_wide_as_the_config_says_and_know_their_group():
    anatomy = tiny.model(num_attention_heads=8).anatomy
    assert (anatomy.width, anatomy.head_width) == (48, 16)
    assert [anatomy.group(head) for head in (3, 4, 5)] == [0, 1, 1]


@torch.no_grad()
def test_a_model_that_accelerate_has_dispatched_keeps_its_hooks():
    from accelerate import dispatch_model

    model, plain = tiny.model(), tiny.model()
    places = {name: "cpu" for name, _ in model.network.named_modules() if name.count(".") == 2}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
    dispatch_model(model.network, {**places, "lm_head": "cpu"}, force_hooks=True)
    forward = model.blocks[0].forward
    assert (
        tt.rank_heads(model, tiny.cases(model)).mean == tt.rank_heads(plain, tiny.cases(plain)).mean
    ).all()
    assert model.blocks[0].forward is forward
