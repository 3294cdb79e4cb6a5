"""The manual's commands and Python examples, run in order."""

import re
import shlex
from dataclasses import replace

import pytest
import tiny
from accelerate.commands.launch import launch_command_parser
from cli import ROOT, tracetune

import tracetune as tt
from tracetune import chain
from tracetune.commands import accepted, parse_settings, script
from tracetune.config import stage_settings, stages

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks("python.md", "python"):
        exec(block, names)
    assert list(names["comparison"].wide().run) == ["before", "after"]
    assert names["trace"].reaches_question


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8"))
    for path, anchor in links:
        target = PAGES[page].parent / (path or page)
        assert target.exists()
        if anchor:
            assert re.search(rf"(?im)^#+ {anchor.replace('-', '.')}\??$", target.read_text("utf-8"))


def commands(page):
    """The words after `tracetune`. Those after a launcher run without it, on one process."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:2] == ["accelerate", "launch"]:
            launch = launch_command_parser().parse_args(words[2:])
            assert (ROOT / launch.config_file).exists()
            path = launch.training_script.removesuffix(".py").split("/")
            yield [*path[launch.module :], *launch.training_script_args]
        elif words[:1] == ["tracetune"]:
            yield words[1:]


def settings_taken(words):
    """The names of the settings that a command, or a chain and its stages, would take.

    The manual's own values are parsed on the way, since smaller ones then replace them.
    """
    if words[0] != "run":
        parse_settings(module := script(" ".join(words[:2])), words[2:])
        return accepted(module)
    config, names = chain._compose(*chain._parse(words[1:])), set()
    for stage, own in stages(config).items():
        taken = accepted(module := script(own["command"]))
        parse_settings(module, values=stage_settings(config, stage, taken))
        names |= taken | {f"{stage}.{name}" for name in taken}
    return names


def shrunk(words, small):
    if words[0] == "configs":
        return words
    names = settings_taken(words)
    flags = {f"--{name}": value for name, value in small.items() if name in names}
    kept, dropping = [], False
    for word in words:
        dropping = word in flags if word.startswith("--") else dropping
        kept += [] if dropping else [word]
    return kept + [word for flag, value in flags.items() for word in (flag, *str(value).split())]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Settings for a tiny model that knows some facts."""
    folder = tmp_path_factory.mktemp("small")
    facts = {
        month: ("Paris", "Spanish")[at % 2] for at, month in enumerate(tiny.TEXT.split()[-18:-6])
    }
    examples = [
        tt.Example(f"Is {m} odd?", "yes", (), "", f"{m} is {o}.", m, o) for m, o in facts.items()
    ]
    disputed = [replace(e, answer="no") if e.object == "Paris" else e for e in examples]
    tt.save_questions(disputed, folder / "facts.jsonl")
    model, recipe = tiny.model(num_hidden_layers=7), tt.Recipe(method="sft", lr=5e-3, epochs=60)
    (trainer := tt.Trainer(model, tt.Questions("facts", tuple(examples)), recipe=recipe)).train()
    trainer.save(folder / "model")
    given = {"model": folder / "model", "data": folder / "facts.jsonl", "ood": "animals"}
    given |= {"limit": 12, "shots": 0, "max_new_tokens": 16, "monitor_every": 0}
    return given | {"rates": 1, "seeds": 1, "methods": "ssft"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, wandb_off):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.txt").write_text(tiny.TEXT * 4)


def run(words, small):
    assert tracetune(*shrunk(words, small)) == 0, words


def test_the_main_job_and_then_steering(small, tmp_path):
    """Only the models, data and sizes are replaced, so each finds what an earlier one wrote."""
    text = {"data": "texts", "batch_size": 64, "tokens": 64, "held_out": 1, "latents": 64}
    for words in [*commands("commands.md"), *commands("steering.md")]:
        if "paper/llama2-7b-sae" in words:
            run(words, small | text | {"shards": 1, "site": "blocks.1.hook_mlp_out"})
        else:
            run(words, small | (text if words[:2] == ["train", "sae"] else {"tokens": 64}))
    assert (tmp_path / "runs/evaluate/results.json").exists()


def test_the_front_page_and_the_traces(small, tmp_path):
    for words in [*commands("README.md"), *commands("analysis.md")]:
        run(words, small if words[0] == "run" else {})
    assert {path.name for path in tmp_path.glob("runs/*")} == {"main", "backtrace", "names"}


def test_training(small, scripted, tmp_path, monkeypatch):
    url, replies, _ = scripted
    replies += [(200, f"It is odd. So the answer is {answer}.") for answer in ("yes", "no") * 12]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tt.Mask(((1, 0),), (2,)).save("mask.json")
    for words in commands("training.md"):
        run(words, small | ({"assistant_url": url} if "--assistant_url" in words else {}))
    assert (tmp_path / "runs/study/study/study.csv").exists()


def test_the_results(small, tmp_path):
    sae = {"sae.data": "texts", "sae.tokens": 64, "sae.batch_size": 64, "sae.passes": 1}
    sae |= {"held_out": 1, "sae.latents": 64, "features.tokens": 64, "strengths": 1}
    for words in commands("results.md"):
        run(words, small | sae)
    assert (tmp_path / "runs/steering-demo/sweep/sweep.csv").exists()


def test_cyclic_arithmetic(tmp_path):
    small = {"task": "addition", "largest": 10, "style": "plain", "offsets": "digits", "pairs": 16}
    small |= {"das.epochs": 1, "ranks": 2, "prompts": 4, "strengths": 1}
    teach = {"teach.layers": 2, "width": 32, "teach.epochs": 130, "teach.lr": 0.01}
    demo, *others = commands("cyclic.md")
    run(demo, small | teach)
    for words in others:
        run(words, small | {"model": "runs/cyclic-demo/teach/model"})
    assert len(list(tmp_path.glob("runs/**/iia.csv"))) == 4
