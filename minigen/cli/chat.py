"""`minigen chat`: a conversation. The prefix cache holds the earlier turns, so only the new one is read."""

import contextlib
import importlib
import re
import select
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from minigen.api.engine import Engine
from minigen.cli import files, options
from minigen.cli.generate import warn_if_shaped, write_answer
from minigen.cli.options import say
from minigen.core.errors import MinigenError, RequestError
from minigen.core.load import Json
from minigen.engine.request import Request

START_AGAIN = "/new"
HELP = f"Ctrl-C ends an answer, Ctrl-D ends the chat, {START_AGAIN} starts again, and /help shows this."
PASTE_SECONDS = 0.05  # a line that follows another sooner than this was not typed


def run(arguments: Namespace) -> int:
    settings, is_typed = options.request_options(arguments), sys.stdin.isatty()
    greeting = Request([{"role": "user", "content": "Hello."}], **settings)
    engine = options.load_engine(arguments)
    engine.cancel(engine.submit(greeting))  # a flag that cannot work fails now, and not at each turn
    options.advise_on_blas()
    history: list[Json] = []
    for line in _typed_lines() if is_typed else _piped_lines():
        if is_typed and line == START_AGAIN:
            history = []
            say("A new conversation.")
        elif is_typed and re.fullmatch(r"/\w+", line):
            say(HELP)
        elif line:
            try:
                history = _answered(engine, [*history, {"role": "user", "content": line}], settings, is_typed)
            except MinigenError as error:
                if not is_typed:
                    raise
                say(f"minigen: error: {error}")
    return 0


def _answered(engine: Engine, messages: list[Any], settings: Json, is_typed: bool) -> list[Json]:
    way_on = f"type {START_AGAIN} to start again" if is_typed else "start a new chat"
    request = Request(messages, **settings)
    try:
        job = engine.submit(request)
    except RequestError as error:
        if "context" in str(error) or "kv_cache_bytes" in str(error):
            raise RequestError(f"the context is full ({error}); {way_on}") from None
        raise
    try:
        result = write_answer(engine, job)
    except KeyboardInterrupt:
        if not is_typed:
            raise
        engine.cancel(job)
        print(flush=True)
        assert job.result
        result = job.result
    warn_if_shaped(job, result)
    if result.finish_reason == "length" and job.max_tokens < request.max_tokens:
        say(f"minigen: the context is full; {way_on}")
    return [*messages, result.message]


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # from now on `input` edits and recalls lines
    say(HELP)
    while True:
        if not sys.stdout.isatty():  # `input` would put its prompt among the answers
            say("> ", end="")
        try:
            lines = [input("> " if sys.stdout.isatty() else "")]
            with contextlib.suppress(EOFError):
                while select.select([sys.stdin], [], [], PASTE_SECONDS)[0]:
                    lines.append(input())
            yield "\n".join(lines).strip()
        except KeyboardInterrupt:
            say("")
        except EOFError:
            return say("")


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(files.read_lines("-"), 1):
        yield files.check_line(line, f"line {number}").strip()
