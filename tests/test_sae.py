import json

import oracles
import pytest
import tiny
import torch
from cli import ROOT, finish, launch, logged_steps, tracetune
from hypothesis import given
from hypothesis import strategies as st
from sae_lens import SAE, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.saes.sae import TrainStepInput
from safetensors.torch import load_file
from torch.testing import assert_close

import tracetune as tt
from tracetune.sae import topk
from tracetune.sae.activations import Batches
from tracetune.sae.corpus import read_lines
from tracetune.sae.learner import Learner

SITE = "blocks.1.hook_mlp_out"


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@given(
    st.sampled_from([8, 40, 1024]),
    st.integers(1, 6),
    st.sampled_from([0, 0.05, 0.9]),
    st.integers(0, 9),
)
def test_losses_and_gradients_equal_sae_lens_under_dense_autograd(latents, k, dead_share, seed):
    ours, rows = topk.TopK(12, latents, k, seed), randn(17, 12, seed=seed)
    for index, weight in enumerate(ours.parameters(), 1):
        weight += 0.3 * randn(*weight.shape, seed=seed + index)
    config = TopKTrainingSAEConfig(
        d_in=12, d_sae=latents, k=k, aux_loss_coefficient=0.5, rescale_acts_by_decoder_norm=False
    )
    dense = TopKTrainingSAE(config)
    names = {
        "W_enc": ours.encoder,
        "b_enc": ours.encoder_bias,
        "W_dec": ours.decoder,
        "b_dec": ours.bias,
    }
    dense.load_state_dict({**names, "W_enc": ours.encoder.T})
    dead = torch.rand(latents, generator=torch.Generator().manual_seed(seed)) < dead_share
    expected = dense.training_forward_pass(TrainStepInput(rows, {}, dead, 0, False))
    expected.loss.backward()

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(topk._SCORES, "cpu", 5 * latents)
        losses, fired = ours.backward(rows, dead, 0.5)
    assert_close(losses, torch.stack(list(expected.losses.values())).detach())
    assert_close(ours(rows), expected.sae_out.detach())
    assert fired.equal(expected.feature_acts.any(0))
    for name, weight in names.items():
        gradient = dense.get_parameter(name).grad
        assert_close(weight.grad, gradient.T if name == "W_enc" else gradient, atol=1e-4, rtol=1e-4)


def test_a_planted_dictionary_is_recovered():
    atoms, draw = torch.nn.functional.normalize(randn(48, 32)), torch.Generator().manual_seed(1)
    learner = Learner(32, tt.SaeRecipe(latents=64, k=3, dead_after=5000))
    for _ in range(800):
        chosen = torch.rand(256, 48, generator=draw).topk(3).indices
        sizes = 1 + torch.rand(256, 3, 1, generator=draw)
        metrics = learner.learn(50 * (sizes * atoms[chosen]).sum(1) + 7, 1e-2)
    assert metrics["explained_variance"] > 0.95
    assert ((atoms @ learner.sae.decoder.T).amax(1) > 0.97).float().mean() >= 0.95
    assert_close(learner.sae.decoder.norm(dim=1), torch.ones(64))


@pytest.mark.parametrize("aux_weight", [0, 1 / 32])
def test_dead_latents_are_counted_and_only_the_auxiliary_loss_moves_them(aux_weight):
    learner = Learner(16, tt.SaeRecipe(latents=32, k=2, dead_after=200, aux_weight=aux_weight))
    learner.sae.encoder_bias[:5] = -20
    counts = [learner.learn(randn(200, 16, seed=step), 1e-3)["dead_latents"] for step in range(2)]
    assert counts == [5, 5]
    assert learner.sae.encoder.grad[:5].any(1).tolist() == [bool(aux_weight)] * 5


def test_the_papers_size_never_holds_a_batch_by_latents_matrix():
    with torch.device("meta"):
        sae = topk.TopK(4096, 512_000 // 2, 32)
    sizes = []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        sae._encode(torch.empty(131_072 // 8, 4096, device="meta"), None, 0)
    assert max(size for size in sizes if size != sae.encoder.numel()) <= 2**28


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sae")
    settings = {
        "model": tiny.save(folder / "model", "gemma2"),
        "data": ["animals"],
        "site": [SITE, "blocks.0.hook_resid_post"],
        **{"latents": 64, "k": 4, "tokens": 600, "batch_size": 20, "passes": 2, "context": 7},
        **{"buffer": 4, "held_out": 3, "dead_after": 40, "lr": 1e-3, "checkpoint_every": 5},
    }
    (folder / "job.yaml").write_text(json.dumps(settings))
    assert (
        tracetune("train", "sae", "--config", folder / "job.yaml", "--out", folder / "alone") == 0
    )
    return folder


def weights(out):
    return {path.name: load_file(path / "sae_weights.safetensors") for path in out.glob("sae/*")}


def trainer(model, text=("animals",), **changes):
    sizes = {"latents": 64, "k": 4, "tokens": 300, "batch_size": 20, "context": 7, "buffer": 4}
    folder = changes.pop("checkpoints", None)
    recipe = tt.SaeRecipe(**{**sizes, "held_out": 3, "lr": 1e-3, **changes})
    return tt.SaeTrainer(model, text, [SITE], recipe, checkpoints=folder)


def test_the_command_logs_its_measures_and_plain_sae_lens_loads_the_result(job):
    assert logged_steps(job / "alone", f"train/{SITE}/dead_latents") == list(range(1, 61))
    assert logged_steps(job / "alone", f"sae/{SITE}/spliced_loss") == [60]
    sae = SAE.load_from_disk(job / "alone" / "sae" / SITE)
    assert (sae.cfg.metadata.hook_name, sae.cfg.d_sae, sae.cfg.k) == (SITE, 64, 4)


@pytest.mark.parametrize("shards", [1, 2])
def test_two_processes_equal_one_whether_they_split_the_batch_or_the_latents(job, shards, tmp_path):
    flags = ["--config", job / "job.yaml", "--out", tmp_path, "--shards", shards]
    finish(launch("ddp", ROOT / "train" / "sae.py", *flags))
    assert len(weights(tmp_path)) == 2
    assert_close(weights(tmp_path), weights(job / "alone"), atol=1e-4, rtol=1e-3)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    model, options = tiny.model(), {"checkpoint_every": 3, "dead_after": 40, "passes": 2}
    whole, broken = trainer(model, **options), trainer(model, checkpoints=tmp_path, **options)
    losses = whole.train()
    next(step for step in broken.steps() if step["train/step"] == 11)
    resumed = trainer(model, checkpoints=tmp_path, **options)
    assert resumed.train() == pytest.approx(losses[9:], 1e-5)


def test_a_saved_sae_reconstructs_raw_activations_as_it_did_in_training(tmp_path):
    model = tiny.model("gemma2")
    (trained := trainer(model)).train()
    trained.save(tmp_path)
    sae = tt.load_sae(tmp_path, model)
    rows = oracles.forward(model, tiny.texts(30)[0])[1][sae.site]
    assert abs(trained.learners[0].scale - 1) > 0.1
    assert_close(
        SAE.load_from_disk(tmp_path)(rows), trained.learners[0](rows), atol=1e-4, rtol=1e-4
    )
    assert (sae.encode(rows) > 0).sum(1).max() <= 4


def test_the_quality_measures_equal_a_naive_splice():
    (trained := trainer(model := tiny.model("gemma2"))).train()
    site, learner = trained.sites[0], trained.learners[0]

    def loss(change):
        def splice(at, rows):
            return torch.cat([rows[:1], change(rows[1:])]) if at == site else rows

        texts = [tuple(text.tolist()) for text in trained.batches.held_out]
        logits = torch.cat([oracles.forward(model, text, splice)[0][1:-1] for text in texts])
        return float(
            torch.nn.functional.cross_entropy(logits, torch.tensor(texts)[:, 2:].flatten())
        )

    found = trained.quality().iloc[0][["clean_loss", "spliced_loss", "zeroed_loss"]]
    assert list(found) == pytest.approx(
        [loss(f) for f in (torch.clone, learner, torch.zeros_like)], 1e-4
    )


def test_outsized_activations_at_bos_change_no_measure_and_no_ranking(tmp_path):
    results = []
    for factor in (1, 1000):
        model = tiny.model(num_hidden_layers=2)

        def inflate(module, args, output, model=model, factor=factor):
            start = model.network.get_input_embeddings().weight[0]
            return output * torch.where((model.entered == start).all(-1, keepdim=True), factor, 1)

        model.blocks[0].register_forward_pre_hook(lambda _, a, m=model: setattr(m, "entered", a[0]))
        hook = model.blocks[1].mlp.register_forward_hook(inflate)
        trained = trainer(model)
        losses = trained.train()
        trained.save(tmp_path / str(factor))
        sae = tt.load_sae(tmp_path / str(factor), model)
        table = tt.read_features(model, sae, tiny.cases(model), text=["animals"], tokens=500)
        hook.remove()
        results.append((losses, trained.quality().explained_variance[0], table.texts.tolist()))
    assert results[0] == results[1]


def test_a_buffer_serves_each_of_its_tokens_once_a_pass_and_runs_no_later_block():
    model, later = tiny.model(), []
    model.blocks[2].mlp.register_forward_hook(lambda *_: later.append(1))
    recipe = tt.SaeRecipe(tokens=42, batch_size=6, context=7, buffer=7, passes=2, held_out=1)
    batches = Batches(model, ["elements"], [tt.site_named(SITE)], recipe)
    first, second = (torch.cat([batches[7 * turn + i][0] for i in range(7)]) for turn in range(2))
    assert not later and not first.equal(second)
    assert_close(first.sort(0).values, second.sort(0).values)
    assert_close(first.sort(0).values, batches._buffers[0].flatten(0, 1).sort(0).values)


@pytest.mark.parametrize("name", ["Animals", "weekdays"])
def test_a_named_sets_training_questions_are_text(name):
    assert next(read_lines([name])).startswith("Q: ")


def test_text_reads_the_same_from_a_file_a_folder_and_a_table(tmp_path):
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.txt").write_bytes("\ufeffCafé one\r\n\r\ntwo\r\n".encode())
    (tmp_path / "rows.jsonl").write_text('{"Text": "Caf\\u00e9 one"}\n{"Text": "two"}\n')
    for source in ("texts", "texts/a.txt", "rows.jsonl"):
        assert [line.strip() for line in read_lines([str(tmp_path / source)])] == [
            "Café one",
            "two",
        ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--site", "blocks.1.mlp"], "blocks.8.hook_mlp_out"),
        (["--site", "blocks.7.hook_mlp_out"], "layers are 0 to 2"),
        (["--data", "missing.txt"], "not a file"),
        (["--shards", 2], "accelerate launch"),
        (["--k", 65], "no smaller than --k"),
        (["--held_out", 99999], "Give more text"),
    ],
)
def test_bad_settings_name_their_remedy(job, flags, message, tmp_path, capsys):
    assert tracetune("train", "sae", "--config", job / "job.yaml", "--out", tmp_path, *flags) == 2
    assert message in capsys.readouterr().err
