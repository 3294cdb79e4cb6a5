"""Every command at one size and at ten times that, with the Python calls that it makes.

Each starts with its libraries imported. `--only start` times what a shell adds to that.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import reduce, wraps
from io import StringIO

from common import alone, arguments, timed

import tracetune as tt
from tracetune.cli import main

ASKED = "--model {model} --data countries --shots 2 --max_new_tokens 48"
TOY = "--model toy-10/model --task months addition --largest 40"
# In order, since some read what an earlier one wrote. n is the count, and few a quarter of it.
COMMANDS = {
    "evaluate": f"analyze evaluate {ASKED} --split train --limit {{n}}",
    "likelihood": f"analyze evaluate {ASKED} --split train --limit {{n}} --scoring likelihood",
    "compare": "analyze compare --runs evaluate-{times} likelihood-{times}",
    "heads": f"analyze heads {ASKED} --limit {{n}}",
    "lens": f"analyze lens {ASKED} --cases heads-{{times}}",
    "mask": "analyze mask --model {model} --head_scores heads-{times} --mlp_scores lens-{times}",
    "knockout": f"analyze knockout {ASKED} --cases heads-{{times}} --mask byhand.json",
    "failures": f"analyze failures {ASKED} --split train --limit {{n}}",
    "backtrace": f"analyze backtrace {ASKED} --limit {{few}}",
    "rationales": f"train rationales {ASKED} --data bare.jsonl --limit {{few}}",
    "ssft": f"train ssft {ASKED} --mask mask-10 --limit {{n}} --epochs 1 --monitor_limit 8",
    "sae": "train sae --model {model} --data countries --mask mask-10 --tokens {tokens}"
    " --latents 4096 --batch_size 256 --held_out 4",
    "features": f"analyze features {ASKED} --sae sae-10 --cases heads-{{times}}",
    "sweep": f"steer sweep {ASKED} --sae sae-10 --limit {{few}} --relative --strengths 0.5",
    "study": f"train study {ASKED} --mask mask-10 --limit {{few}} --train_limit {{few}} --epochs 1"
    " --validation 0.3 --methods ssft --rates 1 --seeds 1",
    "toy": "train toy --task months addition --largest 40 --epochs {epochs}",
    "interchange": f"analyze interchange {TOY} --pairs {{pairs}}",
    "probes": f"analyze probes {TOY} --limit {{prompts}}",
    "das": f"analyze das {TOY} --pairs {{pairs}} --epochs 1 --ranks 8 --lr 1e-2",
    "neurons": f"analyze neurons {TOY} --subspaces das-10 --limit {{prompts}}",
    "fourier": f"steer fourier {TOY} --prompts {{few}}",
}
CALLS = """load_model evaluate compare question_cases rank_heads lens_curves rank_mlps choose_mask
knock_out explain_failures Tracer.questions write_rationales Trainer._learn Monitor.measure
SaeTrainer._learn read_features sweep_repairs measure_model pose_for_study interchange fit_probes
search_subspaces patch_across study_neurons sum_probes steer_sums""".split()  # noqa: SIM905


def measure(words):
    spent = Counter()

    def clocked(name, call):
        @wraps(call)
        def timed_call(*args, **kwargs):
            result, seconds = timed(lambda: call(*args, **kwargs))
            spent[name] += seconds
            return result

        return timed_call

    for name in CALLS:
        *owners, own = name.split(".")
        owner = reduce(getattr, owners, tt)
        setattr(owner, own, clocked(name, getattr(owner, own)))
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()) as said:
        try:
            return timed(lambda: main(words))[1], spent
        except SystemExit:
            raise RuntimeError(said.getvalue()) from None


def write_inputs():
    examples = tt.load_questions("countries", "train").examples
    tt.save_questions([replace(example, rationale="") for example in examples], "bare.jsonl")
    tt.Mask(tuple((layer, 0) for layer in range(10)), (9,)).save("byhand.json")


def from_a_shell(words):
    command = [sys.executable, "-m", "tracetune", *words]
    return timed(lambda: subprocess.run(command, check=True, capture_output=True))[1]


if __name__ == "__main__":
    options = arguments(__doc__, count=24, only=" ".join(["start", *COMMANDS]), folder="")
    os.chdir(options.folder or tempfile.mkdtemp())
    os.environ.setdefault("WANDB_MODE", "offline")
    multiprocessing.set_forkserver_preload(["__main__", "tracetune.evaluation.study", "peft"])
    write_inputs()
    for name in options.only.split():
        if name == "start":
            one = f"analyze evaluate {ASKED} --limit 1 --max_new_tokens 1 --overwrite"
            for words in ("--help", one.format(model=options.model)):
                print(f"{min(from_a_shell(words.split()) for _ in range(3)):.1f} s: {words}")
            continue
        for times in (1, 10):
            n = options.count * times
            sizes = {"n": n, "few": n // 4, "tokens": 64 * n, "times": times}
            sizes |= {"epochs": 7 * times, "pairs": 400 * times, "prompts": 120 * times}
            line = f"{COMMANDS[name]} --out {name}-{times} --overwrite"
            words = line.format(model=options.model, **sizes).split()
            (seconds, spent), memory = alone(measure, words, start="forkserver")
            calls = ", ".join(f"{call} {own:.1f}" for call, own in spent.most_common())
            print(f"{name:12}{times:2}×: {seconds:6.1f} s, {memory:3.1f} GB ({calls})", flush=True)
