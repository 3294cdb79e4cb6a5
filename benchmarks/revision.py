"""This checkout against another commit of it. Without --dtype, each has its own default."""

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
    "training": (training.tracetune, {"batch": 32, "prefix": 300, "lowest_layer": 0}),
    "unshared": (training.tracetune, {"batch": 32, "prefix": 0, "lowest_layer": 0}),
    "evaluation": (
        evaluation.tracetune,
        {"data": "countries", "questions": 32, "prefix": 300, "tokens": 128},
    ),
    "ranking": (partial(heads.tracetune, effect="path"), {"pairs": 8, "prefix": 280}),
}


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
            print(f"{name}, {options.model}, {options.dtype}")
            job, sizes = JOBS[name]
            timings = race(
                {"checkout": job, options.commit: job},
                Namespace(**vars(options), **sizes),
                {options.commit: importing_from(site)},
            )
            ours, theirs = (timing.results for timing in timings.values())
            if name == "evaluation":
                print(f"{sum(map(str.__eq__, ours[0], theirs[0], strict=True))} replies agree")
            else:
                differences = (abs(a - b) for a, b in zip(ours, theirs, strict=True))
                print(f"They differ by at most {max(map(np.max, differences)):.0e}")
