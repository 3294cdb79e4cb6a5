"""The built wheel, installed apart from the checkout. Its dependencies are this environment's."""

import re
import shutil
import sys
import sysconfig
import tomllib
from importlib.metadata import packages_distributions

import tiny
from cli import ROOT, finish, free_port, start, write_questions

import tracetune as tt


def test_the_wheel_runs_by_itself_and_copies_out_its_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skipped = shutil.ignore_patterns(".*", "*.egg-info", "build", "runs", "tests", "__pycache__")
    shutil.copytree(ROOT, "source", ignore=skipped)
    uv = [sys.executable, "-m", "uv"]
    finish(start(*uv, "build", "--wheel", "--no-build-isolation", "--out-dir", ".", "./source"))
    finish(start(sys.executable, "-m", "venv", "--without-pip", "fresh"))
    python, (site,) = tmp_path / "fresh/bin/python", tmp_path.glob("fresh/lib/*/site-packages")
    finish(start(*uv, "pip", "install", "--no-deps", "--python", python, *tmp_path.glob("*.whl")))
    shutil.rmtree("source")
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"tracetune"}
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


def test_every_library_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = [*project["dependencies"], *project["optional-dependencies"]["assistant"], "deepspeed"]
    declared = {re.match(r"[\w-]+", line)[0] for line in listed}
    folders = "tracetune", "analyze", "train", "steer"
    source = "".join(path.read_text() for f in folders for path in (ROOT / f).rglob("*.py"))
    lines = re.findall(r"^ *(?:lazy )?(?:from (\w+)\S* import |import (\w+))", source, re.M)
    imported = set(map("".join, lines)) - sys.stdlib_module_names - {"tracetune"}
    owners = packages_distributions()
    assert {owners[name][0].lower().replace("_", "-") for name in imported} <= declared


def test_a_command_prints_nothing_but_its_own_messages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [
        "--model",
        tiny.save("model", "gpt2"),
        "--data",
        write_questions(tmp_path / "q.jsonl", 4),
    ]
    flags += ["--method", "lora", "--lora_rank", 1, "--shots", 0, "--max_new_tokens", 2]
    output = finish(start(sys.executable, "-m", "tracetune", "train", "ssft", *flags))
    assert [line.split()[0] for line in output.splitlines()] == ["Tuning", "Wrote"], output
