import json

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import tracetune as tt
from tracetune.tuning.slices import count_parameters

MODEL = tiny.model(num_attention_heads=8)
NOISE = np.random.default_rng(0).normal(size=(40, 3, 8))


def choose(heads=NOISE, preference=(0, 0, 0), knockout=(1, 1, 1), split="train", **sizes):
    def scores(values):
        return tt.Scores(values, MODEL.identity, {"data": "mine", "split": split})

    wobble = NOISE[..., 0] - NOISE[..., 0].mean(0)
    mlps = tt.MlpRanking(scores(wobble / 99 + preference), scores(wobble + knockout))
    return tt.choose_mask(MODEL, scores(heads), mlps, **{"heads": 2, **sizes})


def test_the_top_heads_are_chosen_and_the_halves_agree_only_on_real_ones():
    planted = NOISE.copy()
    planted[:, 2, 5] += 9
    planted[:, 0, 1] += 5
    planted[:, 1, 1] -= 20
    mask = choose(planted)
    assert mask.heads == ((2, 5), (0, 1))
    assert mask.about["split_half_agreement"]["heads"] == 1
    assert choose(NOISE).about["split_half_agreement"]["heads"] < 0.3


def test_the_mlp_is_the_most_preferring_of_those_whose_knockout_matters():
    mask = choose(preference=(9, 2, 1), knockout=(0.1, 1, 5))
    assert (mask.mlps, mask.about["notes"]) == ((1,), [])


def test_if_no_knockout_passes_the_largest_is_taken_and_it_says_so():
    mask = choose(preference=(9, 2, 1), knockout=(0.01, -3, 0.1))
    assert mask.mlps == (2,)
    assert "knockout effect alone" in mask.about["notes"][0]


def test_scores_from_a_test_split_are_refused():
    with pytest.raises(tt.InputError, match="--split train"):
        choose(split="test")


@given(st.sets(st.tuples(st.integers(0, 2), st.integers(0, 7)), min_size=1), st.integers(0, 9))
def test_a_random_mask_has_the_same_layers_and_as_many_parameters(heads, seed):
    mask = tt.Mask(tuple(heads), (1,))
    control = tt.random_mask(MODEL, mask, seed)
    assert sorted(layer for layer, _ in set(control.heads)) == sorted(layer for layer, _ in heads)
    assert control.about["parameters"] == count_parameters(MODEL.network, MODEL.anatomy, mask)
    assert set(control.mlps) <= {1, *(layer for layer, _ in heads)}


def test_a_random_mask_avoids_the_traced_parts():
    mask = tt.Mask(((0, 1), (0, 2), (2, 7)), (2,))
    control = tt.random_mask(MODEL, mask)
    assert not set(control.heads) & set(mask.heads)
    assert control.mlps == (0,)


def test_heads_that_share_keys_and_values_are_named():
    assert tt.Mask(((1, 5),), ()).bystanders(MODEL.anatomy) == [(1, 4), (1, 6), (1, 7)]


def test_the_file_has_the_documented_keys_and_reads_back(tmp_path):
    mask = choose()
    mask.save(tmp_path / "mask.json")
    saved = json.loads((tmp_path / "mask.json").read_text())
    assert (saved["format"], saved["heads"]) == (1, [list(head) for head in mask.heads])
    assert saved["scores"]["heads"] == {"data": "mine", "split": "train", "cases": 40}
    assert tt.Mask.load(tmp_path) == mask


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "heads": [[0, 1]], "ml', "not valid JSON"),
        ('{"heads": [], "mlps": [0]}', 'does not state "format"'),
        ('{"format": 2, "heads": [], "mlps": [0]}', "Upgrade tracetune"),
        ('{"format": 1, "heads": [0, 1], "mlps": []}', "malformed"),
        ('{"format": 1, "heads": [[0, 1.5]], "mlps": []}', "not a whole number"),
        ('{"format": 1, "heads": [[0, 8]], "mlps": []}', "heads 0 to 7"),
        ('{"format": 1, "heads": [], "mlps": [-1]}', "layers 0 to 2"),
    ],
)
def test_a_bad_mask_is_refused(text, message, tmp_path):
    (tmp_path / "mask.json").write_text(text)
    with pytest.raises(tt.InputError, match=message):
        tt.Mask.load(tmp_path).check(MODEL.anatomy)
