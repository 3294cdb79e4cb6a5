"""The built wheel, installed apart from the checkout. Its dependencies are this environment's."""

import shutil
import sys
import sysconfig

import tiny
from cli import ROOT, finish, free_port, start, write_questions

import tracetune as tt


def test_the_wheel_runs_by_itself_and_copies_out_its_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skipped = shutil.ignore_patterns(".*", "*.egg-info", "build", "runs", "tests", "__pycache__")
    shutil.copytree(ROOT, "source", ignore=skipped)
    pip = [sys.executable, "-m", "pip"]
    finish(start(*pip, "wheel", "--no-deps", "--no-build-isolation", "./source"))
    finish(start(sys.executable, "-m", "venv", "--without-pip", "fresh"))
    python, (site,) = tmp_path / "fresh/bin/python", tmp_path.glob("fresh/lib/*/site-packages")
    finish(start(*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")))
    shutil.rmtree("source")
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "tracetune"}
    shipped = [ROOT / "tracetune", ROOT / "configs"]
    wanted = {p.name for folder in shipped for p in folder.rglob("*.*") if p.suffix != ".pyc"}
    assert wanted <= {path.name for path in site.rglob("*")}

    # A path in a .pth file adds the dependencies, and not the checkout's editable install.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    finish(start(python, "-m", "tracetune", "configs", "mine"))
    assert "Name a new folder" in finish(start(python, "-m", "tracetune", "configs", "mine"), 2)
    launch = ["-m", "accelerate.commands.launch", "--config_file", "mine/accelerate/ddp.yaml"]
    launch += [
        "--num_processes",
        2,
        "--main_process_port",
        free_port(),
        "-m",
        "tracetune.train.ssft",
    ]
    flags = ["--model", tiny.save("model"), "--data", write_questions(tmp_path / "q.jsonl", 4)]
    finish(start(python, *launch, *flags, "--method", "lora", "--lora_rank", 1, "--shots", 0))
    assert tt.load_model("model", "runs/ssft/adapter").tuned_parameters
