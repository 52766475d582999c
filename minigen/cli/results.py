"""The results of `minigen batch`: one JSON object a line, only ever appended, so that a run can be resumed."""

import contextlib
import fcntl
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TextIO

from minigen.core.errors import MinigenError
from minigen.core.load import Json


@dataclass(slots=True)
class Earlier:
    """What a later run needs to know of a result. Those of version 0.1 have no settings."""

    request_hash: str
    failed: bool
    settings: Json | None
    offset: int
    is_claimed: bool = False  # by a line of this run


class Stored(dict[str, list[Earlier]]):
    """By the id, as JSON, in the order of the file."""

    def of(self, identity: Any, hashes: list[str]) -> list[Earlier]:
        results = self.get(json.dumps(strict(identity)), ())
        return [result for result in results if result.request_hash in hashes and not result.is_claimed]

    def superseded(self) -> Iterator[Earlier]:
        """The results that stand for a line, but are followed by that of an edit which has been taken back."""
        for results in self.values():
            claimed = [result for result in results if result.is_claimed]
            if len(claimed) == 1 and claimed[0].request_hash != results[-1].request_hash and not claimed[0].failed:
                yield claimed[0]


def strict(value: Any) -> Any:
    """Python reads and writes NaN and Infinity, which are not JSON. They become strings."""
    return json.loads(json.dumps(value), parse_constant=str)


@contextlib.contextmanager
def opened(name: str | None) -> Iterator[tuple[TextIO, Stored]]:
    """Where results go, and those that are there already. A file stays locked against other runs."""
    try:
        with open(name, "a", encoding="utf-8") if name else contextlib.nullcontext(sys.stdout) as output:
            if not (name and os.path.isfile(name)):  # a pipe or a device
                yield output, Stored()
                return
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield output, (stored := _read(name))
            with open(name, "rb") as earlier:  # a reader may count on a line's last result being its own
                for result in stored.superseded():
                    earlier.seek(result.offset)
                    output.write(earlier.readline().decode("utf-8-sig"))
    except BlockingIOError:
        raise MinigenError(f"another run is writing to {name}; wait for it, or choose another --output") from None
    except OSError as error:
        if error.filename or isinstance(error, BrokenPipeError):
            raise
        raise MinigenError(f"cannot write {name or 'standard output'}: {error.strerror}") from error


def _read(name: str) -> Stored:
    """A last line that an interruption cut short is removed."""
    found = Stored()
    shared: dict[str, Any] = {}  # a million results hold a few different settings
    with open(name, "r+b") as output:
        for number, line in enumerate(output, 1):
            whole, offset = line.endswith(b"\n"), output.tell() - len(line)
            try:
                if line.strip():
                    record = json.loads(line, parse_constant=str)
                    settings = shared.setdefault(json.dumps(record.get("settings")), record.get("settings"))
                    result = Earlier(record["request_hash"], record["finish_reason"] == "error", settings, offset)
                    found.setdefault(json.dumps(record["id"]), []).append(result)
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
                if whole or not isinstance(error, ValueError) or not b'{"id": '.startswith(line[:7]):
                    raise MinigenError(f"{name}, line {number}, is not a result; choose another --output") from None
                output.truncate(offset)
                break
            if not whole:
                output.write(b"\n")
    return found
