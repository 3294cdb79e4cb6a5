import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import tiny
import wandb
from hypothesis import settings

import tracetune as tt

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", params=tiny.FAMILIES)
def family_model(request):
    """A tiny model of each family in turn. Tests leave its weights alone."""
    return tiny.model(request.param)


@pytest.fixture(scope="session")
def published():
    """The folder of the publishers' benchmark files."""
    folder = Path(os.environ.get("TRACETUNE_TEST_DATA", "missing"))
    if not folder.is_dir():
        pytest.skip("TRACETUNE_TEST_DATA names no folder")
    return folder


@pytest.fixture(scope="session")
def gpt2():
    return tt.load_model("openai-community/gpt2", device="cpu")


@pytest.fixture(scope="session")
def smol():
    return tt.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")


@pytest.fixture(scope="session", autouse=True)
def no_wandb_account(tmp_path_factory):
    """The real client, which finds no credentials and keeps its files out of the home folder."""
    home = tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(home / name))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture
def wandb_off(monkeypatch):
    """For tests of other things. The client reads its environment once, so it is reset."""
    monkeypatch.setenv("WANDB_MODE", "disabled")
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.fixture
def scripted():
    """An endpoint that gives the (status, text) replies in a list, for faults on demand."""
    replies, keys = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            keys.append(self.headers["Authorization"])
            status, text = replies.pop(0)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            completion = {"choices": [{"message": {"content": text}}]}
            body = json.dumps(
                completion if status == 200 else {"error": {"message": text}}
            ).encode()
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", replies, keys
        server.shutdown()
