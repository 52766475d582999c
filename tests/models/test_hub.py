"""Downloads from a mock Hub on loopback."""

import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import tiny
from huggingface_hub import constants

from minigen import ModelError, load
from minigen.models.hub import _has_needed_files, locate
from tests.terminal import Terminal

NAME = "owner/tiny"


class Hub(ThreadingHTTPServer):
    fault = None  # or "weights", or the name of an error
    requests = 0

    def publish(self, folder):
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()} | {"README.md": b"not needed"}
        self.commit = hashlib.sha1(b"".join(self.files.values())).hexdigest()
        self.fetched = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, file = self.server, self.path.rpartition("/")[2]
        hub.requests += 1
        if hub.fault not in (None, "weights"):
            self.reply(403 if hub.fault == "GatedRepo" else 404, b"{}", {"X-Error-Code": hub.fault})
        elif self.path.startswith("/api/models/"):
            listing = {"id": NAME, "sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            self.reply(200, json.dumps(listing).encode(), {})
        elif file not in hub.files or (hub.fault and self.command == "GET" and file.startswith("model-00002")):
            self.reply(404, b"", {})
        else:
            hub.fetched.append(file)
            headers = {"X-Repo-Commit": hub.commit, "ETag": hashlib.sha1(hub.files[file]).hexdigest()}
            self.reply(200, hub.files[file], headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(("127.0.0.1", 0), Handler) as hub:
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        hub.publish(tiny.write_model(tmp_path / "first", shards=2))
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        # The client of this process has read those already.
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(hub.url).model_info)
        yield hub
        hub.shutdown()


def fetched():
    return (locate(NAME) / "model-00002-of-00002.safetensors").read_bytes()


def test_the_command_downloads_once_and_then_shows_only_the_answer(hub):
    arguments = ["generate", "hi", "--regex", "[a-z]{12}", "--model", NAME]
    with Terminal(*arguments) as terminal:
        assert terminal.wait() == 0 and re.search(rb"safetensors: 100%", terminal.shown)
    assert "README.md" not in hub.fetched
    hub.requests = 0
    with Terminal(*arguments) as terminal:
        assert terminal.wait() == 0 and re.fullmatch(rb"(minigen: .*BL.*\n)?[a-z]{12}\r\n", terminal.shown)
    assert hub.requests == 0


def test_weights_change_only_when_the_user_updates_them(hub, tmp_path):
    old = fetched()
    hub.publish(tiny.write_model(tmp_path / "second", shards=2, seed=1))
    huggingface_hub.hf_hub_download(NAME, "config.json")  # another program, or an update that was interrupted
    hub.requests = 0
    assert fetched() == old and hub.requests == 0
    for file in hub.files:
        huggingface_hub.hf_hub_download(NAME, file)
    assert fetched() == hub.files["model-00002-of-00002.safetensors"] != old


def test_another_revision_does_not_stand_in_for_main(hub, tmp_path):
    pinned = locate(NAME, hub.commit)
    hub.publish(tiny.write_model(tmp_path / "second", shards=2, seed=1))
    hub.fault = "weights"
    for _ in range(2):
        with pytest.raises(ModelError, match="could not be downloaded"):
            locate(NAME)
    hub.fault = None
    assert locate(NAME) != pinned == locate(NAME, pinned.name)


def test_an_interrupted_download_keeps_its_finished_files(hub):
    hub.fault = "weights"
    with pytest.raises(ModelError):
        locate(NAME)
    hub.fault, hub.fetched = None, []
    assert fetched() and "model-00001-of-00002.safetensors" not in hub.fetched


def test_finders_files_in_the_cache_do_no_harm(hub):
    home = locate(NAME).parent.parent
    for name in ("refs/.DS_Store", "refs/._main", "snapshots/.DS_Store"):
        (home / name).write_bytes(b"\0\5\x16\xff\xb0")
    hub.requests = 0
    assert fetched() and hub.requests == 0


def test_a_cache_that_lacks_the_template_is_completed_or_refused(hub):
    for file in hub.files.keys() - {"tokenizer_config.json", "chat_template.jinja"}:
        huggingface_hub.hf_hub_download(NAME, file)
    hub.fault = "RepoNotFound"
    with pytest.raises(ModelError):
        load(NAME)
    hub.fault, hub.fetched = None, []
    engine = load(NAME)
    assert engine.tokenize("hi") != engine.tokenize("hi", raw=True) and "safetensors" not in str(hub.fetched)


def test_a_model_that_has_no_template_needs_the_hub_only_once(hub, tmp_path):
    hub.publish(tiny.write_model(tmp_path / "base", template=None))
    locate(NAME)
    hub.requests = 0
    assert locate(NAME) and hub.requests == 0


def test_a_missing_tokenizer_is_refused_before_the_weights_are_fetched(hub):
    del hub.files["tokenizer.json"]
    with pytest.raises(ModelError, match="has no tokenizer.json"):
        load(NAME)
    assert "safetensors" not in str(hub.fetched)


def test_a_config_is_refused_before_the_weights_are_fetched(hub, tmp_path):
    hub.publish(tiny.write_model(tmp_path / "other", model_type="mamba"))
    with pytest.raises(ModelError, match="mamba"):
        load(NAME)
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("GatedRepo", "is gated"),
        ("RepoNotFound", "is not on the Hub"),
        ("RevisionNotFound", "has no revision"),
        ("weights", "could not be downloaded"),
    ],
)
def test_errors_name_the_model_and_the_cause(hub, fault, message):
    hub.fault = fault
    with pytest.raises(ModelError, match=f"^{NAME} .*{message}.*$"):
        load(NAME)


def test_other_formats_are_named_with_the_way_on(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    for model, words in [("m.gguf", "llama.cpp"), (tmp_path, "mlx_lm.fuse")]:
        with pytest.raises(ModelError, match=f"{words}.*logits_processor"):
            load(model)


def test_a_snapshot_that_lacks_a_shard_is_not_whole(tmp_path):
    tiny.write_model(tmp_path, shards=3)
    assert _has_needed_files(tmp_path)
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    assert not _has_needed_files(tmp_path)
