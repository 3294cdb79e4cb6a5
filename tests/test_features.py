"""Loading SAEs, published ones included, and reading their features."""

import json

import numpy as np
import oracles
import pandas as pd
import pytest
import tiny
import torch
from cli import tracetune
from sae_lens.loading import pretrained_sae_loaders
from safetensors.torch import save_file
from torch.testing import assert_close

import tracetune as tt


def serve(monkeypatch, files):
    """The download alone is replaced, so sae-lens's own registry and converters run."""

    def download(repo_id, filename, subfolder="", **_):
        wanted = "/".join(filter(None, [repo_id, subfolder, filename]))
        if wanted not in files:
            raise pretrained_sae_loaders.EntryNotFoundError(wanted)
        return str(files[wanted])

    monkeypatch.setattr(pretrained_sae_loaders, "hf_hub_download", download)


def test_a_gemma_scope_sae_reads_the_mlp_after_its_norm(tmp_path, monkeypatch):
    network = tiny.network("gemma2", hidden_size=2304, num_hidden_layers=2)
    network.name_or_path = "google/gemma-2-2b"
    model, draw = tt.Model.of(network, tiny.tokenizer()), np.random.default_rng(0)
    encoder = draw.standard_normal((2304, 16384), np.float32) / 48
    biases = {
        "b_enc": np.full(16384, 0.1),
        "b_dec": np.ones(2304),
        "threshold": np.full(16384, 7.0),
    }
    np.savez(tmp_path / "params.npz", W_enc=encoder, W_dec=encoder.T, **biases)
    folder = "google/gemma-scope-2b-pt-mlp/layer_1/width_16k/average_l0_105"
    serve(monkeypatch, {f"{folder}/params.npz": tmp_path / "params.npz"})
    sae = tt.load_sae("gemma-scope-2b-pt-mlp-canonical:layer_1/width_16k/canonical", model)

    (text,), normed = tiny.texts(5), []
    with model.blocks[1].post_feedforward_layernorm.register_forward_hook(
        lambda *call: normed.append(call[-1][0, -1:])
    ):
        network(torch.tensor([text]))
    before = normed[0] @ torch.from_numpy(encoder) + 0.1
    codes = sae.encode(*tt.Engine(model).run([tt.Branch(text)], [sae.site]))
    assert 0 < codes.count_nonzero() < 200
    assert_close(codes, before * (before > 7), atol=1e-2, rtol=1e-3)
    assert sae.link(7) == "https://neuronpedia.org/gemma-2-2b/1-gemmascope-mlp-16k/7"


def test_an_sae_of_centred_activations_gets_them_centred(gpt2, tmp_path, monkeypatch):
    site, torch_draw = "blocks.3.hook_resid_pre", torch.Generator().manual_seed(0)
    encoder = torch.randn(768, 32, generator=torch_draw) + 1
    weights = {"W_enc": encoder, "W_dec": encoder.T.contiguous()}
    save_file({**weights, "b_enc": torch.zeros(32), "b_dec": torch.zeros(768)}, tmp_path / "w")
    old = {"model_name": "gpt2-small", "hook_point": site, "d_in": 768, "d_sae": 32}
    (tmp_path / "cfg.json").write_text(json.dumps({**old, "dtype": "torch.float32"}))
    folder = f"jbloom/GPT2-Small-SAEs-Reformatted/{site}"
    names = {"cfg.json": "cfg.json", "sae_weights.safetensors": "w"}
    serve(monkeypatch, {f"{folder}/{name}": tmp_path / own for name, own in names.items()})
    sae, rows = tt.load_sae(f"gpt2-small-res-jb:{site}", gpt2), torch.randn(4, 768) + 3

    assert sae.site == tt.Site("resid_pre", 3)
    expected = ((rows - rows.mean(1, keepdim=True)) @ encoder).relu()
    assert_close(sae.encode(rows), expected, atol=1e-3, rtol=1e-4)
    assert_close(sae.reconstruct(rows + 5), sae.reconstruct(rows) + 5, atol=0.1, rtol=1e-3)


@pytest.mark.parametrize(
    ("about", "message"),
    [
        ({"model_name": "gemma-2-2b"}, "another model"),
        ({"hook_name": "blocks.9.hook_mlp_out"}, "layers are 0 to 2"),
        ({"hook_name": "blocks.1.attn.hook_z"}, "cannot attach"),
        ({"hook_name_out": "blocks.1.hook_mlp_out"}, "transcoder"),
        ({"normalize_activations": "expected_average_only_in"}, "rescaled"),
    ],
)
def test_an_sae_for_something_else_is_refused(about, message, tmp_path):
    with pytest.raises(tt.InputError, match=message):
        tt.load_sae(tiny.sae(tmp_path, tiny.model(), **about), tiny.model())


def test_a_trained_sae_knows_its_model_by_the_weights(tmp_path):
    recipe = tt.SaeRecipe(latents=32, tokens=8, batch_size=8, context=4, held_out=1)
    (trainer := tt.SaeTrainer(tiny.model(), ["animals"], ["blocks.0.hook_mlp_out"], recipe)).train()
    trainer.save(tmp_path)
    assert len(tt.load_sae(tmp_path, tiny.model(seed=1), any_model=True)) == 32
    with pytest.raises(tt.InputError, match="sae_any_model"):
        tt.load_sae(tmp_path, tiny.model(seed=1))
    (tmp_path / "sae_weights.safetensors").write_bytes(b"cut short")
    with pytest.raises(tt.InputError, match="Cannot load the SAE"):
        tt.load_sae(tmp_path, tiny.model())


def test_zeroing_a_feature_moves_the_activation_by_its_value_times_its_decoder_row(tmp_path):
    model, (text,) = tiny.model("gemma2"), tiny.texts(6)
    sae, engine = tt.load_sae(tiny.sae(tmp_path, model), model), tt.Engine(model)
    clean, final = engine.run([tt.Branch(text)], [sae.site, engine.final])
    codes = sae.encode(clean)[0]
    on, off = int(codes.argmax()), int(codes.argmin())
    branches = [tt.Branch(text, (sae.edit(feature),)) for feature in (on, off)]
    moved, finals = engine.run(branches, [sae.site, engine.final])
    assert_close(clean[0] - moved[0], codes[on] * sae.sae.W_dec[on].detach(), atol=1e-4, rtol=1e-4)
    assert_close(model.logits(finals[1:]), model.logits(final))


def test_features_are_the_most_active_and_the_one_that_promotes_a_concept_comes_first(tmp_path):
    model = tiny.model()
    sae, cases = tt.load_sae(tiny.sae(tmp_path, model), model), tiny.cases(model, 3)
    rows = [oracles.forward(model, case.object.tokens)[1][sae.site][-1] for case in cases.cases]
    mean = sae.sae.encode(torch.stack(rows)).mean(0).detach()
    planted, (paris,) = int(mean.topk(5).indices[-1]), model.tokenizer(" Paris").input_ids[1:]
    sae.sae.W_dec.data[planted] = model.network.lm_head.weight[paris]

    table = tt.read_features(
        model, sae, cases, top=5, concept="Paris", text=["countries"], tokens=640
    )
    assert set(table.feature) == set(mean.topk(5).indices.tolist())
    assert table.activation.tolist() == pytest.approx(mean[table.feature.tolist()].tolist(), 1e-4)
    assert table.feature[0] == planted and table.promotes[0].startswith(" Paris")
    assert table.texts[0].count("«") == 3


def test_the_assistant_explains_and_scores_features(scripted, tmp_path, monkeypatch, wandb_off):
    url, replies, _ = scripted
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tiny.sae("sae", tt.load_model(tiny.save("model")))
    (tmp_path / "pairs.csv").write_text("prompt,counterfactual\nIs it,So\nA river,The\n")
    scores = [("rivers", 11), ("rivers", 2), ("cities", 9)]
    replies += [(200, json.dumps({"explanation": text, "relevance": n})) for text, n in scores]
    flags = ["--model", "model", "--sae", "sae", "--data", "pairs.csv", "--top", 2]
    assert (
        tracetune("analyze", "features", *flags, "--assistant_url", url, "--assistant_model", "m")
        == 0
    )
    table = pd.read_csv("runs/features/features.csv")
    assert table["explanation (model-labelled)"].tolist() == ["cities", "rivers"]
    assert table.texts.str.contains("«").all()
