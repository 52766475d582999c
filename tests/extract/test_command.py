import json
import subprocess
import sys

import pytest

from minigen.cli import extract, main, options
from tests.extract.readers import MAYBE, STRING, listing, reading, record

NAMES = json.dumps(record(names=listing(STRING)))


@pytest.fixture
def command(folder, capsys, monkeypatch, tmp_path):
    """It runs in a folder of its own, with a model that lists the words that have a capital."""
    engine = reading(folder, lambda chunk: {"results": [word for word in chunk.split() if word[0].isupper()]})
    monkeypatch.setattr(options, "load_engine", lambda _: engine)
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(["extract", *arguments]), *capsys.readouterr())


def test_a_line_of_json_for_each_file(command, tmp_path):
    (tmp_path / "a.txt").write_text("with Zoë\r\nand Bob\x9b", encoding="utf-16")
    (tmp_path / "b.txt").write_text("")
    assert command("a.txt", "b.txt", "--schema", NAMES)[:2] == (0, '{"names":["Zoë","Bob\\u009b"]}\n{"names":[]}\n')
    printed = json.loads(command("a.txt", "--schema", NAMES, "--spans")[1])
    assert (printed["file"], printed["spans"]) == ("a.txt", {"/names/0": [5, 8], "/names/1": [13, 17]})


def test_progress_warnings_and_errors_go_to_standard_error(command, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("Ada Bob Cy Dee Eve Flo Gus Hal")
    (tmp_path / "empty.txt").write_text("")
    monkeypatch.setattr(extract, "QUIET_SECONDS", 0)
    schema = json.dumps(listing(STRING, minItems=1))
    status, out, err = command("empty.txt", "a.txt", "--schema", schema, "--max-tokens", "25")
    failed, short = map(json.loads, out.splitlines())
    assert (status, failed, short[0]) == (1, None, "Ada")
    assert "error: empty.txt: the text has nothing" in err and "warning: a.txt" in err and "chunk/s" in err


def test_a_missing_file_is_named_before_any_work(command, tmp_path):
    (tmp_path / "a.txt").write_text("Ada")
    status, out, err = command("a.txt", "b.txt", "--schema", NAMES)
    assert (status, out) == (1, "") and "cannot read b.txt" in err


def test_standard_input(folder):
    arguments = ["extract", "--model", str(folder), "--schema", json.dumps(record(name=MAYBE)), "-m", "30"]
    printed = subprocess.check_output([sys.executable, "-m", "minigen", *arguments], input="Ada", text=True)
    assert json.loads(printed) == {"name": None}  # a random model writes nothing that is in the text


def test_what_was_dropped_is_printed_and_warned_of(command, tmp_path):
    (tmp_path / "a.txt").write_text("with Ada and Bob")
    status, out, err = command("a.txt", "--schema", json.dumps(listing(STRING, maxItems=1)), "--spans")
    assert (status, json.loads(out)["value"]) == (0, ["Ada"]) and "was left out" in err
    assert json.loads(out)["dropped"] == [{"pointer": "/1", "value": "Bob", "reason": "its item is past maxItems"}]
