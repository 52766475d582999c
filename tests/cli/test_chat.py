import subprocess
import sys

import tiny

import minigen
from tests.terminal import Terminal


def test_from_a_pipe_each_line_is_a_turn_and_only_the_new_one_is_read(command, monkeypatch, tmp_path):
    jobs, submit = [], minigen.Engine.submit
    monkeypatch.setattr(minigen.Engine, "submit", lambda *arguments: jobs.append(submit(*arguments)) or jobs[-1])
    (tmp_path / "turns").write_bytes(b"\xef\xbb\xbfOne thing.\r\n\r\nAnother.")
    with open(tmp_path / "turns") as turns:
        monkeypatch.setattr(sys, "stdin", turns)
        assert command("chat", "--regex", "ok", "--system", "Be brief.")[:2] == (0, "ok\nok\n")
    first, second = jobs[-2:]
    assert [message["content"] for message in second.request.prompt] == ["One thing.", "ok", "Another."]
    assert second.result.cached_tokens >= first.result.prompt_tokens - 1


def test_a_pipe_that_generate_does_not_read_is_mentioned(folder):
    arguments = [sys.executable, "-m", "minigen", "generate", "Sum up.", "--model", folder, "--regex", "ok"]
    shown = subprocess.check_output(arguments, input="Some text.", stderr=subprocess.STDOUT, text=True)
    assert shown.index("--prompt-file -") < shown.index("ok\n")


def test_a_file_comes_before_the_prompt(command, monkeypatch, tmp_path):
    prompts, submit = [], minigen.Engine.submit
    monkeypatch.setattr(minigen.Engine, "submit", lambda self, it: prompts.append(it.prompt) or submit(self, it))
    (tmp_path / "notes").write_text("Some text.\n")
    with open(tmp_path / "notes") as notes:
        monkeypatch.setattr(sys, "stdin", notes)
        for name in ("-", tmp_path / "notes"):
            assert command("generate", "Sum up.", "--prompt-file", name, "--regex", "ok")[:2] == (0, "ok\n")
    assert prompts == ["Some text.\n\nSum up."] * 2


def test_pasted_lines_are_one_turn_and_help_is_no_turn(folder):
    with Terminal("chat", "--model", folder, "--regex", "Z{3}") as terminal:
        terminal.type(b"", b"> ")
        shown = terminal.type(b"one\rtwo\rthree\r", b"ZZZ") + terminal.type(b"/help\r", b"shows this.\r\n> ")
        terminal.type(b"\x04", b"")
        assert terminal.wait() == 0 and (shown + terminal.shown).count(b"ZZZ") == 1


def test_a_closed_input_is_an_empty_one(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)  # as Python has it after `<&-`
    assert command("generate", "Hi", "--regex", "ok")[:2] == (0, "ok\n")
    assert command("chat")[:2] == (0, "")
    sys.stdin.close()


def test_in_a_terminal(tmp_path):
    folder = tiny.write_model(tmp_path, max_position_embeddings=4096)
    with Terminal("chat", "--model", folder, "--regex", "(x[0-9]){1500}!", "--max-tokens", 3100) as terminal:
        terminal.type(b"", b"> ")
        terminal.type(b"Helo\x1b[Dl\r", b"x")
        assert b"!" not in terminal.type(b"\x03", b"> ")
        terminal.type(b"\x1b[A", b"Hello")
        assert b"context is full" in terminal.type(b" Z" * 1000 + b"\r", b"/new to start again")
        terminal.type(b"/new\r", b"A new conversation.\r\n")
        terminal.type(b"Hi\r", b"x")
        terminal.type(b"\x03", b"> ")
        terminal.type(b"\x04", b"")
        assert terminal.wait() == 0
