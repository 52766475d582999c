"""The results of `minigen batch`: one JSON object a line, only ever appended, so that a run can be resumed."""

import contextlib
import fcntl
import json
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from minigen.errors import MinigenError


class Earlier(NamedTuple):
    """What a later run needs to know of a result. Those of version 0.1 have no settings."""

    failed: bool
    settings: dict[str, Any] | None


Index = dict[tuple[str, str | None], list[Earlier]]  # by the id, as JSON, and the request's hash


@contextlib.contextmanager
def opened(name: str | None) -> Iterator[tuple[TextIO, Index]]:
    """Where results go, and those that are there already. A file stays locked against other runs."""
    with open(name, "a", encoding="utf-8") if name else contextlib.nullcontext(sys.stdout) as output:
        if not (name and os.path.isfile(name)):  # a pipe or a device
            yield output, {}
            return
        try:
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise MinigenError(f"another run is writing to {name}; wait for it, or choose another --output") from None
        yield output, _read(name)


def _read(name: str) -> Index:
    """A last line that an interruption cut short is removed."""
    found: Index = {}
    shared: dict[str, Any] = {}  # a million results hold a few different settings
    with open(name, "r+b") as output:
        for number, line in enumerate(output, 1):
            whole = line.endswith(b"\n")
            try:
                if line.strip():
                    record = json.loads(line)
                    key = json.dumps(record["id"]), record.get("request_hash")
                    settings = shared.setdefault(json.dumps(record.get("settings")), record.get("settings"))
                    found.setdefault(key, []).append(Earlier(record["finish_reason"] == "error", settings))
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                if whole or not isinstance(error, ValueError) or not b'{"id": '.startswith(line[:7]):
                    raise MinigenError(f"{name}, line {number}, is not a result; choose another --output") from None
                output.truncate(output.tell() - len(line))
                break
            if not whole:
                output.write(b"\n")
    return found
