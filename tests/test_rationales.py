"""Rationales from a local model, and from an assistant on a real server on this machine."""

import time
import urllib.request
from dataclasses import replace

import pytest
from cli import finish, free_port, start, tracetune

import tracetune as tt
from tracetune.assistant import KEY_VARIABLE

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "sk-not-a-real-key"
QUESTIONS = (
    tt.Example("Is a cat a mammal?", "yes"),
    tt.Example("Is a cat a mammal or not?", "no"),
    tt.Example("Is ice cold?", "yes", rationale="Ice is frozen."),
)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    tt.save_questions(QUESTIONS, tmp_path / "questions.jsonl")


def test_a_local_model_writes_rationales_that_training_takes(smol):
    explained = tt.write_rationales(
        smol, tt.load_questions("questions.jsonl", "train"), max_new_tokens=48
    )
    assert explained[0].question == QUESTIONS[0].question
    assert "cat" in explained[0].rationale.lower() and "answer is" not in explained[0].rationale
    assert explained[-1] == QUESTIONS[-1]
    tt.save_questions(explained[:1], "rationales.jsonl")
    questions = tt.load_questions("questions.jsonl", "train", rationales="rationales.jsonl")
    assert questions.examples == (explained[0], QUESTIONS[-1])
    assert "left out 1 questions without a rationale" in questions.notes[0]


def test_a_real_server_writes_rationales_and_is_asked_only_once(tmp_path):
    # Whatever the model answers, it is right for one of these and wrong for the other.
    tt.save_questions([replace(QUESTIONS[0], answer=a) for a in ("yes", "no")], "questions.jsonl")
    port = free_port()
    server = start(
        "transformers",
        "serve",
        SMOL,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--device",
        "cpu",
        "--dtype",
        "float32",
    )
    flags = ["--data", "questions.jsonl", "--max_new_tokens", 48, "--attempts", 2]
    flags += [
        "--assistant_url",
        f"http://127.0.0.1:{port}/v1",
        "--assistant_model",
        SMOL,
        "--temperature",
        0.1,
    ]
    try:
        for _ in range(600):
            try:
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health")
                break
            except OSError:
                assert server.poll() is None, finish(server, None)
                time.sleep(0.2)
        assert tracetune("train", "rationales", *flags, "--out", "first") == 0
    finally:
        server.kill()
        finish(server, None)
    assert tracetune("train", "rationales", *flags, "--out", "cached") == 0
    first, cached = (
        tt.load_questions(f"{name}/rationales.jsonl").examples for name in ("first", "cached")
    )
    assert first == cached
    assert ["cat" in example.rationale.lower() for example in first] == [True]
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ]


def test_a_busy_server_is_retried_and_only_a_right_reasoned_reply_is_kept(scripted):
    url, replies, keys = scripted
    replies += [(503, ""), (200, "Cats hiss. So the answer is no."), (200, "So the answer is yes.")]
    replies += [(200, "Cats purr. So the answer is yes. Anything else?")]
    (explained,) = tt.write_rationales(
        tt.Assistant(url, "any"), tt.Questions("mine", QUESTIONS[:1])
    )
    assert explained.rationale == "Cats purr."
    assert keys == [f"Bearer {KEY}"] * 4


def test_a_refusal_that_quotes_the_key_is_reported_without_it(scripted, capsys):
    url, replies, _ = scripted
    replies.append((401, f"{KEY} is wrong"))
    flags = [
        "--data",
        "questions.jsonl",
        "--limit",
        1,
        "--assistant_url",
        url,
        "--assistant_model",
        "any",
    ]
    assert tracetune("train", "rationales", *flags) == 2
    message = capsys.readouterr().err
    assert "[key] is wrong" in message and KEY not in message


def test_openais_key_is_not_sent_to_the_named_endpoint(scripted, monkeypatch):
    url, replies, keys = scripted
    monkeypatch.delenv(KEY_VARIABLE)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    replies.append((200, "Hello"))
    assert tt.Assistant(url, "any").ask([{"role": "user", "content": "Hi"}], str) == "Hello"
    assert keys == ["Bearer none"]
