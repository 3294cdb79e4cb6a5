"""Running commands as a user does, and reading their W&B runs back with W&B's own client."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tracetune.cli import main

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


def tracetune(*words):
    """In this process. Returns the exit status."""
    try:
        main([str(word) for word in words])
    except SystemExit as stop:
        return stop.code
    return 0


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*command):
    """In a process group of its own, with this environment's programs on the path."""
    return subprocess.Popen(
        [str(word) for word in command],
        env={
            **os.environ,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "OMP_NUM_THREADS": "1",
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    output = process.communicate(timeout=300)[0]
    assert status is None or process.returncode == status, output[-6000:]
    return output


def launch(config, *command):
    """On two processes, with one of the shipped Accelerate configs."""
    return start(
        *(
            "accelerate",
            "launch",
            "--config_file",
            ROOT / "configs" / "accelerate" / f"{config}.yaml",
        ),
        *("--num_processes", 2, "--main_process_port", free_port(), *command),
    )


def leet(verb, folder, *options):
    command = [BIN / "wandb", "leet", verb, folder / "wandb", *options]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def records(folder, kind):
    """Those of one kind, in the log of the folder's newest W&B run."""
    command = [BIN / "wandb", "leet", "inspect", "--json", folder / "wandb"]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    return [entry[kind] for entry in map(json.loads, lines) if entry["type"] == kind]


def logged_steps(folder, key):
    history = leet("history", folder, "--keys", key)
    assert history["axes"] == {key: "train/step"}
    return [row["train/step"] for row in history["rows"]]


def write_questions(path, count, start=0):
    rows = (
        {
            "question": f"Is {number} odd?",
            "answer": bool(number % 2),
            "rationale": f"The capital of {number} is Paris." + " It has a river." * (number % 3),
            "subject": str(number),
            "object": "Paris",
            "candidates": ["Spanish"],
        }
        for number in range(start, start + count)
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    return path
