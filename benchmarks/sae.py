"""Top-K SAEs: a step, and from text to SAE, against sae-lens and EleutherAI's sparsify.

From text, it needs a file of some 60,000 tokens as --text.
"""

import os
import tempfile
from functools import partial

import torch
from common import alone, arguments, load, load_peer, race, timed

import tracetune as tt
from tracetune.model.device import choose_device
from tracetune.sae.activations import read_sites
from tracetune.sae.corpus import read_lines, sequences
from tracetune.sae.learner import Learner

CONTEXT, HELD_OUT, AUX = 64, 32, 1 / 32
os.environ["SPARSIFY_DISABLE_TRITON"] = "0" if torch.cuda.is_available() else "1"


def recipe(options, **more):
    sizes = {"latents": options.latents, "k": options.k, "batch_size": options.batch}
    return tt.SaeRecipe(**sizes, lr=options.lr, aux_weight=AUX, **more)


def on_random_rows(options, step):
    """Adam, the squared error and the auxiliary loss, with a share of the latents dead."""
    device = choose_device("auto")
    rows = torch.randn(options.batch, options.width, device=device)
    dead = torch.arange(options.latents, device=device) < options.dead * options.latents
    return lambda: step(rows, dead)


def tracetune_step(options):
    learner = Learner(options.width, recipe(options), choose_device("auto"))

    def step(rows, dead):
        learner.idle.copy_(dead * learner.recipe.dead_after)
        learner.learn(rows, options.lr)

    return on_random_rows(options, step)


def sae_lens_step(options, sparse=True):
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.saes.sae import TrainStepInput

    sizes = {"d_in": options.width, "d_sae": options.latents, "k": options.k}
    config = TopKTrainingSAEConfig(**sizes, aux_loss_coefficient=AUX, use_sparse_activations=sparse)
    sae = TopKTrainingSAE(config).to(choose_device("auto"))
    optimizer = torch.optim.Adam(sae.parameters(), options.lr, fused=True)

    def step(rows, dead):
        sae.training_forward_pass(TrainStepInput(rows, {}, dead, 0, False)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return on_random_rows(options, step)


def sparsify_step(options):
    from sparsify import SaeConfig, SparseCoder

    config = SaeConfig(num_latents=options.latents, k=options.k)
    sae = SparseCoder(options.width, config, choose_device("auto"))
    optimizer = torch.optim.Adam(sae.parameters(), options.lr, fused=True)

    def step(rows, dead):
        sae.set_decoder_norm_to_unit_norm()
        output = sae(rows, dead_mask=dead)
        (output.fvu + AUX * output.auxk_loss).backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimizer.step()
        optimizer.zero_grad()

    return on_random_rows(options, step)


def middle(model):
    return tt.Site("mlp_out", model.anatomy.layers // 2)


@torch.no_grad()
def explained(model, reconstruct, texts):
    (rows,) = read_sites(tt.Engine(model), texts, [middle(model)])
    rows = rows.float()
    return 1 - float((reconstruct(rows) - rows).square().mean() / rows.var(0).mean())


def tracetune_from_text(options):
    model = load(options)
    settings = recipe(options, tokens=options.steps * options.batch, schedule="linear")
    make = tt.SaeTrainer  # imported before the clock starts, as sparsify is

    def train(folder):
        trainer = make(model, [options.text], [middle(model)], settings)
        trainer.train()
        trainer.save(folder)
        return trainer

    with tempfile.TemporaryDirectory() as folder:
        trainer, seconds = timed(lambda: train(folder))
        sae = tt.load_sae(folder, model)
    return seconds, explained(model, sae.reconstruct, trainer.batches.held_out)


def sparsify_from_text(options):
    """Its own trainer, on the same sequences and schedule, and without BOS in the loss."""
    from datasets import Dataset
    from sparsify import SaeConfig, TrainConfig, Trainer

    model = load_peer(options, "fast")
    blocks, lines = model.anatomy.blocks.partition(".")[2], options.batch // CONTEXT

    def train(folder):
        texts = list(sequences(model, read_lines([options.text]), CONTEXT))
        rows = {"input_ids": texts[HELD_OUT:][: options.steps * lines]}
        assert len(rows["input_ids"]) == options.steps * lines, "--text is too short"
        config = TrainConfig(
            SaeConfig(num_latents=options.latents, k=options.k),
            batch_size=lines,
            optimizer="adam",
            lr=options.lr,
            lr_warmup_steps=0,
            auxk_alpha=AUX,
            exclude_tokens=[int(texts[0][0])],
            hookpoints=[f"{blocks}.{middle(model).layer}.{model.anatomy.mlp}"],
            log_to_wandb=False,
            save_dir=folder,
        )
        trainer = Trainer(
            config, Dataset.from_dict(rows).with_format("torch"), model.network.base_model
        )
        trainer.fit()
        return next(iter(trainer.saes.values())), texts[:HELD_OUT]

    with tempfile.TemporaryDirectory() as folder:
        (sae, held_out), seconds = timed(lambda: train(folder))
    return seconds, explained(model, lambda rows: sae(rows).sae_out, held_out)


if __name__ == "__main__":
    sizes = {"width": 576, "latents": 36_864, "k": 32, "batch": 2048}
    options = arguments(__doc__, **sizes, dead=0.1, lr=1e-3, text="", steps=20)
    steps = {"tracetune": tracetune_step, "sparsify": sparsify_step, "sae-lens": sae_lens_step}
    race({**steps, "sae-lens-dense": partial(sae_lens_step, sparse=False)}, options)
    ours = None
    for contender in (tracetune_from_text, sparsify_from_text) if options.text else ():
        (seconds, variance), _ = alone(contender, options)
        ours = ours or seconds
        print(
            f"{contender.__name__}: {seconds:.0f} s, {seconds / ours:.2f}×, explains {variance:.3f}"
        )
