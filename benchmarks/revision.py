"""This checkout, by default and in float32, against another commit of it with its defaults."""

import subprocess
import sys
import tempfile
from argparse import Namespace
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import evaluation
import heads
import numpy as np
import training
from common import arguments, race

JOBS = {
    "training": (training.tracetune, {"batch": 16, "prefix": 300, "lowest_layer": 0}),
    "evaluation": (
        evaluation.tracetune,
        {"data": "countries", "questions": 32, "prefix": 300, "tokens": 128},
    ),
    "ranking": (partial(heads.tracetune, effect="path"), {"pairs": 4, "prefix": 280}),
}


def in_float32(job, options):
    return job(Namespace(**vars(options) | {"dtype": "float32"}))


@contextmanager
def importing_from(folder):
    """A process that is spawned within this finds its modules there first."""
    sys.path.insert(0, folder)
    yield
    sys.path.remove(folder)


if __name__ == "__main__":
    options = arguments(__doc__, commit="HEAD", jobs=" ".join(JOBS))
    with tempfile.TemporaryDirectory() as site:
        source = f"git+{Path(__file__).resolve().parent.parent.as_uri()}@{options.commit}"
        install = ["uv", "pip", "install", "--quiet", "--no-deps", "--target", site, source]
        subprocess.run([sys.executable, "-m", *install], check=True)
        for name in options.jobs.split():
            print(f"{name}, {options.model}")
            job, sizes = JOBS[name]
            timings = race(
                {"default": job, "float32": partial(in_float32, job), options.commit: job},
                Namespace(**vars(options), **sizes),
                {options.commit: importing_from(site)},
            )
            theirs = timings.pop(options.commit).results
            for own, timing in timings.items():
                if name == "evaluation":
                    same = sum(map(str.__eq__, timing.results[0], theirs[0], strict=True))
                    print(f"{own} gives the same reply to {same} questions")
                else:
                    difference = np.abs(np.subtract(timing.results, theirs)).max()
                    print(f"{own} differs by at most {difference:.0e}")
