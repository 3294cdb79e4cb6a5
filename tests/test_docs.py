import re
import shlex
from dataclasses import replace

import pytest
import tiny
from cli import ROOT, tracetune

import tracetune as tt
from tracetune.commands import COMMANDS, accepted, parse_settings, script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks(ROOT / "docs" / "python.md", "python"):
        exec(block, names)
    assert list(names["comparison"].wide().run) == ["before", "after"]
    assert names["trace"].reaches_question


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    split = (shlex.split(line, comments=True) for line in lines)
    return [
        (" ".join(w[1:3]), w[3:])
        for w in split
        if w[:1] == ["tracetune"] and " ".join(w[1:3]) in COMMANDS
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for command, flags in commands(page):
        assert parse_settings(script(command), flags).seed == 0
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_commands_run_in_order_on_a_tiny_model_that_knows_some_facts(
    tmp_path, monkeypatch, wandb_off
):
    """Only the models, data and sizes are replaced, so each finds what an earlier one wrote."""
    monkeypatch.chdir(tmp_path)
    facts = {
        month: ("Paris", "Spanish")[at % 2] for at, month in enumerate(tiny.TEXT.split()[-18:-6])
    }
    examples = [
        tt.Example(f"Is {m} odd?", "yes", (), "", f"{m} is {o}.", m, o) for m, o in facts.items()
    ]
    disputed = [replace(e, answer="no") if e.object == "Paris" else e for e in examples]
    tt.save_questions(disputed, "facts.jsonl")
    model, recipe = tiny.model(num_hidden_layers=7), tt.Recipe(method="sft", lr=5e-3, epochs=60)
    (trainer := tt.Trainer(model, tt.Questions("facts", tuple(examples)), recipe=recipe)).train()
    trainer.save("model")
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts" / "a.txt").write_text(tiny.TEXT * 4)
    small = {"model": "model", "data": "facts.jsonl", "ood": "animals", "limit": 12, "shots": 0}
    small |= {"max_new_tokens": 16, "monitor_every": 0, "tokens": 64, "held_out": 1, "latents": 64}

    written = set()
    for page in ("commands.md", "steering.md"):
        for command, flags in commands(ROOT / "docs" / page):
            own = small | ({"data": "texts", "batch_size": 64} if command == "train sae" else {})
            given = [f"--{k}={v}" for k, v in own.items() if k in accepted(script(command))]
            again = command in written and "--out" not in flags
            out = ["--out", f"runs/again-{len(written)}"] if again else []
            assert tracetune(*command.split(), *flags, *given, *out) == 0, (command, flags)
            written.add(command)
    assert len(written) == 9
