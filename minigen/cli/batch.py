"""`minigen batch`: a JSON Lines file through the continuous batch, one result a line as each finishes.

The input is read a few lines ahead of the free rows. Each result carries a hash of its request, so a second run on
the same output file does what is missing or was edited, and nothing else.
"""

import contextlib
import hashlib
import json
import os
import queue
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from minigen import files
from minigen.cli import options
from minigen.constraint.kinds import from_json
from minigen.engine.job import Job
from minigen.engine.request import Request, Result
from minigen.errors import MinigenError, RequestError

CONSTRAINTS = ("schema", "regex", "choice")
READ_AHEAD = 16


class Entry(NamedTuple):
    id: Any
    line: int
    request_hash: str
    fields: dict[str, Any] | MinigenError


class Report:
    """Writes results, and keeps the progress bar."""

    def __init__(self, output: TextIO, total: int | None) -> None:
        self.output, self.total = output, total
        self.done = self.failed = 0
        self._drawn = 0.0

    def write(self, entry: Entry, result: Result) -> None:
        record = {"id": entry.id, "line": entry.line, **vars(result), "request_hash": entry.request_hash}
        record["tokens"] = len(result.tokens)
        text = json.dumps(record, ensure_ascii=False)
        print(text.encode(errors="backslashreplace").decode(), file=self.output, flush=True)
        self.count(failed=result.error is not None)

    def count(self, failed: bool) -> None:
        self.done, self.failed = self.done + 1, self.failed + failed
        if time.monotonic() - self._drawn > (0.1 if sys.stderr.isatty() else 10):
            self.draw(end="" if sys.stderr.isatty() else "\n")

    def draw(self, end: str) -> None:
        self._drawn = time.monotonic()
        bar = f"[{'#' * (30 * self.done // self.total):<30}] {self.done}/{self.total}" if self.total else self.done
        options.say(f"\r{bar} done, {self.failed} failed", end=end)


def run(arguments: Namespace) -> int:
    defaults = options.request_options(arguments)
    Request("a check of the flags", **defaults)
    can_reread = arguments.input != "-" and (os.path.isfile(arguments.input) or not os.path.exists(arguments.input))
    total = sum(bool(line.strip()) for line in files.read_lines(arguments.input)) if can_reread else None
    earlier = _earlier_results(arguments.output) if arguments.output and os.path.isfile(arguments.output) else {}
    engine = options.load_engine(arguments)
    options.advise_on_blas()
    running: dict[Job, Entry] = {}

    def step() -> None:
        engine.step()
        for job in list(running):
            if job.result:
                report.write(running.pop(job), job.result)

    def step_while_input_lags() -> bool:
        """A pipe's writer may be waiting for the results so far."""
        if busy := bool(running) and not can_reread:
            step()
        return busy

    with _open_output(arguments.output) as output:
        report = Report(output, total)
        for entry in _read_ahead(_entries(arguments.input), step_while_input_lags):
            identity = json.dumps(entry.id)
            if failures := earlier.get((identity, entry.request_hash)) or earlier.get((identity, None)):
                report.count(failures.pop())
                continue
            try:
                running[engine.submit(_request(entry, defaults, arguments))] = entry
            except MinigenError as error:
                report.write(entry, Result("", None, [], "error", f"line {entry.line}: {error}"))
            while len(running) > arguments.max_batch:
                step()
        while running:
            step()
    report.draw(end="\n")
    return 1 if report.failed else 0


def _open_output(name: str | None) -> contextlib.AbstractContextManager[TextIO]:
    return open(name, "a", encoding="utf-8") if name else contextlib.nullcontext(sys.stdout)


def _read_ahead(entries: Iterator[Entry], meanwhile: Callable[[], bool]) -> Iterator[Entry]:
    """The same entries, read on a thread. While none is ready, `meanwhile` runs until it returns False."""
    ready: queue.Queue[Entry | Exception | None] = queue.Queue(READ_AHEAD)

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


def _entries(name: str) -> Iterator[Entry]:
    for number, line in enumerate(files.read_lines(name), 1):
        if not (line := line.lstrip("\ufeff").strip()):  # files joined with `cat` have a mark at each seam
            continue
        try:
            fields = json.loads(files.check_line(line, "it"))
            line = json.dumps(fields)
            if not isinstance(fields, dict):
                raise RequestError('expected an object such as {"prompt": "..."}')
        except (ValueError, RecursionError) as error:
            place = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            fields = RequestError(f"not JSON: {place}")
        except MinigenError as error:
            fields = error
        identity = fields.pop("id", None) if isinstance(fields, dict) else None
        digest = hashlib.sha256(line.encode(errors="replace")).hexdigest()[:16]
        yield Entry(number if identity is None else identity, number, digest, fields)


def _request(entry: Entry, defaults: dict[str, Any], arguments: Namespace) -> Request:
    if isinstance(entry.fields, MinigenError):
        raise entry.fields
    fields = {name: value for name, value in entry.fields.items() if value is not None}
    prompts = [fields.pop(name) for name in ("prompt", "messages") if name in fields]
    kinds = [kind for kind in CONSTRAINTS if kind in fields]
    if len(prompts) != 1 or len(kinds) > 1:
        raise RequestError("give one of prompt and messages, and at most one of schema, regex and choice")
    prompt = options.with_system(prompts[0], fields.pop("system", arguments.system))
    for kind in kinds:
        constraint = from_json(kind, json.dumps(fields.pop(kind)), arguments.extra_keys, arguments.whitespace)
        defaults = defaults | {"constraint": constraint}
    if unknown := fields.keys() - {*defaults, "logit_bias", "logprobs"}:
        raise RequestError(f"unknown field {min(unknown)!r}")
    if isinstance(bias := fields.get("logit_bias"), dict):  # JSON keys are strings
        fields["logit_bias"] = {int(key) if key.isdecimal() and len(key) < 20 else key: bias[key] for key in bias}
    return Request(prompt, **defaults | fields)


def _earlier_results(name: str) -> dict[tuple[str, str | None], list[bool]]:
    """By id and hash, whether each result failed. A last line that an interruption cut short is removed."""
    found: dict[tuple[str, str | None], list[bool]] = {}
    with open(name, "r+b") as output:
        for number, line in enumerate(output, 1):
            whole = line.endswith(b"\n")
            try:
                if line.strip():
                    record = json.loads(line)
                    key = json.dumps(record["id"]), record.get("request_hash")
                    found.setdefault(key, []).append(record["finish_reason"] == "error")
            except (ValueError, KeyError, TypeError) as error:
                if whole or not isinstance(error, ValueError) or not b'{"id": '.startswith(line[:7]):
                    raise MinigenError(f"{name}, line {number}, is not a result; choose another --output") from None
                output.truncate(output.tell() - len(line))
                break
            if not whole:
                output.write(b"\n")
    return found
