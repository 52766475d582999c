"""`minigen batch`: a JSON Lines file through the continuous batch, one result a line as each finishes.

The input is read a few lines ahead of the free rows. Each result carries a hash of its line and the flags that shaped
it, so a second run on the same output does what is missing or was edited, and notices if the flags have changed.
"""

import contextlib
import hashlib
import itertools
import json
import os
import queue
import re
import sys
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from tqdm import tqdm

from minigen.api.engine import Engine
from minigen.cli import files, options, results
from minigen.core.errors import MinigenError, RequestError
from minigen.core.load import Json
from minigen.engine.job import Job
from minigen.engine.request import Request, Result

FIELDS = {"prompt", "messages", *options.CONSTRAINTS, *options.DEFAULTS} - {"constraint"}
KEEP_THEIR_ORDER = {"schema", "tools", "arguments", "template_options"}
READ_AHEAD = 16
MAX_LEADING_LINES = 1000  # before the first line that looks like a request
MAX_ID_BRACKETS = 500  # so that Python's `json` can write the id, and read it again


class InputLine(NamedTuple):
    id: Any
    line: int
    hashes: list[str]  # this version's, and that of earlier ones, which depended on the order of the keys
    fields: Json
    error: str | None


class ResultWriter:
    """Writes results, judges those of earlier runs, and keeps the progress bar."""

    def __init__(self, output: TextIO, earlier: results.Stored, settings: Json, total: int | None) -> None:
        self.output, self.earlier, self.settings = output, earlier, settings
        self.failed = self.outdated = 0
        self.warnings: set[str] = set()
        layout = "{bar:30} {n}/{total} done{postfix} [{elapsed}<{remaining}]" if total else "{n} done{postfix}"
        self.bar = tqdm(total=total, bar_format=layout, mininterval=0.1 if sys.stderr.isatty() else 10)

    def write(self, entry: InputLine, result: Result, request: Request | None = None) -> None:
        record = {"id": entry.id, "line": entry.line, **vars(result), "tokens": len(result.tokens)}
        del record["spans"], record["dropped"], record["history"]  # only `extract` and `act` have them
        record["tool_calls"] = [call._asdict() for call in result.tool_calls]
        record |= {"request_hash": entry.hashes[0], "settings": _defaults_for(entry, self.settings)}
        if request and request.show_schema is None and request.shows_schema_in_chat:
            record["settings"]["show_schema"] = None  # which tells it from a result of before this was the default
        text = json.dumps(results.strict(record), ensure_ascii=False).encode(errors="backslashreplace").decode()
        with tqdm.external_write_mode() if self.output.isatty() else contextlib.nullcontext():
            print(options.harmless(text), file=self.output, flush=True)
        self.count(failed=result.error is not None)

    def skips(self, entry: InputLine, retry_failed: bool) -> bool:
        """Whether an earlier result stands for this line. Each stands for one line, as lines may be equal."""
        if not (earlier := self.earlier.of(entry.id, entry.hashes)):
            return False
        now = _defaults_for(entry, self.settings)
        best = min(reversed(earlier), key=lambda result: (result.failed, bool(_changed(result.settings or {}, now))))
        best.is_claimed = True
        if best.failed and retry_failed:
            return False
        if best.failed:
            self.warn("some lines failed in an earlier run; --retry-failed runs them again")
        elif best.settings is None:
            self.warn("some results do not record their settings, which are unknown; they count as done")
        elif changed := _changed(best.settings, now):
            flags = ", ".join(f"--{name.replace('_', '-')}" for name in changed)
            self.warn(f"some results were made with other settings ({flags}); give those, or another --output")
            self.outdated += 1
            self.count(failed=False, done=0)
            return True
        self.count(best.failed)
        return True

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.add(message)
            tqdm.write(f"minigen: warning: {message}", sys.stderr)

    def count(self, failed: bool, done: int = 1) -> None:
        self.failed += failed
        outdated = f", {self.outdated} left with other settings" if self.outdated else ""
        self.bar.set_postfix_str(f"{self.failed} failed{outdated}", refresh=False)
        self.bar.update(done)


def run(arguments: Namespace) -> int:
    flags = options.fields_from(arguments)
    options.request_options(arguments)  # blames the flag or the file, where a line would get the blame later
    _request({"prompt": "a check of the flags"} | flags, arguments)
    can_reread = arguments.input != "-" and (os.path.isfile(arguments.input) or not os.path.exists(arguments.input))
    total = sum(1 for _ in _lines(arguments.input)) if can_reread else None
    with results.opened(arguments.output) as (output, earlier):
        engine = options.load_engine(arguments)
        options.advise_on_blas()
        report = ResultWriter(output, earlier, _settings(arguments, flags), total)
        with report.bar:
            _run_lines(engine, arguments, flags, report, is_pipe=not can_reread)
    return 1 if report.failed or report.outdated else 0


def _run_lines(engine: Engine, arguments: Namespace, flags: Json, report: ResultWriter, is_pipe: bool) -> None:
    running: dict[Job, InputLine] = {}

    def step() -> None:
        engine.step()
        for job in list(running):
            if job.result:
                report.write(running.pop(job), job.result, job.request)

    def step_while_input_lags() -> bool:
        """A pipe's writer may be waiting for the results so far."""
        if busy := bool(running) and is_pipe:
            step()
        return busy

    for entry in _read_ahead(itertools.starmap(_entry, _lines(arguments.input)), step_while_input_lags):
        if report.skips(entry, arguments.retry_failed):
            continue
        try:
            if entry.error:
                raise RequestError(entry.error)
            defaults = options.for_prompt(
                _defaults_for(entry, flags), entry.fields.get("messages", entry.fields.get("prompt"))
            )
            running[engine.submit(_request(defaults | entry.fields, arguments))] = entry
        except Exception as error:  # whatever one line causes is that line's result
            report.write(entry, Result("", None, [], "error", f"line {entry.line}: {error}"))
        while len(running) > arguments.max_batch:
            step()
    while running:
        step()


def _read_ahead(entries: Iterator[InputLine], meanwhile: Callable[[], bool]) -> Iterator[InputLine]:
    """The same entries, read on a thread. While none is ready, `meanwhile` runs until it returns False."""
    ready: queue.Queue[InputLine | Exception | None] = queue.Queue(READ_AHEAD)

    def read() -> None:
        try:
            for entry in entries:
                ready.put(entry)
            ready.put(None)
        except Exception as error:
            ready.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        while ready.empty() and meanwhile():
            pass
        if isinstance(item := ready.get(), Exception):
            raise item
        if item is None:
            return
        yield item


def _lines(name: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. A file of another format is refused as a whole."""
    stripped = (line.lstrip("\ufeff").strip() for line in files.read_lines(name))  # `cat` leaves a mark at each seam
    lines = ((number, line) for number, line in enumerate(stripped, 1) if line)
    start = []
    for number, line in itertools.islice(lines, MAX_LEADING_LINES):
        start.append((number, line))
        if re.match(r"\{.", line) and start[0][1] != "[":
            break
    else:
        if start:
            problem = "is not JSON Lines (is it CSV, or one JSON document?)"
            raise MinigenError(f'{name} {problem}: each line must be one object, such as {{"prompt": "..."}}')
    yield from start
    yield from lines


def _entry(number: int, line: str) -> InputLine:
    hashes = [_digest(line)]
    try:
        fields = json.loads(files.check_line(line, "it"))
        hashes = [_digest(json.dumps(_in_order(fields))), _digest(json.dumps(fields))]
        if not isinstance(fields, dict):
            raise RequestError('expected an object such as {"prompt": "..."}')
        fields = {name: value for name, value in fields.items() if value is not None}
        identity = fields.pop("id", number)
        if len(re.findall(r"[\[{]", json.dumps(identity))) > MAX_ID_BRACKETS:
            raise RequestError("id nests too deeply")
        return InputLine(identity, number, hashes, fields, None)
    except json.JSONDecodeError as error:
        return InputLine(number, number, hashes, {}, f"not JSON: {error.msg} at column {error.colno}")
    except (MinigenError, ValueError, RecursionError) as error:
        return InputLine(number, number, hashes, {}, str(error))


def _in_order(value: Any) -> Any:
    """With sorted keys, except inside what the model is shown as it stands, or writes in that order."""
    if isinstance(value, dict):
        return {key: value[key] if key in KEEP_THEIR_ORDER else _in_order(value[key]) for key in sorted(value)}
    return list(map(_in_order, value)) if isinstance(value, list) else value


def _changed(stored: Json, now: Json) -> list[str]:
    if now.get("show_schema") is False:  # a result that does not speak of it was not shown its schema
        stored = {"show_schema": False} | stored
    return sorted(name for name in stored | now if stored.get(name) != now.get(name))


def _defaults_for(entry: InputLine, flags: Json) -> Json:
    """The flags that this line does not override. Its own constraint overrides one of any kind."""
    overridden = entry.fields.keys() & FIELDS
    if not overridden.isdisjoint(options.CONSTRAINTS):
        overridden.update(options.CONSTRAINTS)
    return {name: value for name, value in flags.items() if name not in overridden}


def _request(fields: Json, arguments: Namespace) -> Request:
    if unknown := fields.keys() - FIELDS:
        raise RequestError(f"unknown field {min(unknown)!r}")
    prompts = [fields.pop(name) for name in ("prompt", "messages") if name in fields]
    if len(prompts) != 1 or len(fields.keys() & options.CONSTRAINTS) > 1:
        raise RequestError("give one of prompt and messages, and at most one of schema, regex, choice and grammar")
    if isinstance(bias := fields.get("logit_bias"), dict):  # JSON keys are strings
        fields["logit_bias"] = {int(key) if key.isdecimal() and len(key) < 20 else key: bias[key] for key in bias}
    return Request(prompts[0], **options.options_from(fields, arguments))


def _settings(arguments: Namespace, flags: Json) -> Json:
    """The model, and each flag that can change an answer and is not at its default. A long value becomes its hash."""
    settings = {name: value for name in ("revision", "dtype", "extra_keys") if (value := getattr(arguments, name))}
    if arguments.whitespace != "flexible":
        settings["whitespace"] = arguments.whitespace
    for name, value in flags.items():
        text = json.dumps(value)
        settings[name] = value if len(text) <= 60 else f"sha256:{_digest(text)}"
    is_folder = os.path.isdir(arguments.model)
    return {"model": os.path.realpath(arguments.model) if is_folder else arguments.model} | settings


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
