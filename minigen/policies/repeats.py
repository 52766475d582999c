"""What repeats: items that cycle in a list, and a phrase that cycles in a text. This only looks; `loops.py` acts.

A counter does not make an item new. It is a leading list number, or one number field beside others that stay equal.
"""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

MAX_CYCLE_ITEMS, MAX_CYCLE_BYTES = 64, 1024
MAX_REPEAT_BYTES = 4 * MAX_CYCLE_BYTES  # of a phrase's repeats that are kept track of
COMPARED_BYTES = 256  # of an unfinished item

_SCALAR = re.compile(rb'("(?:[^"\\]|\\.)*")(:?)|[^][{},"]+')  # a key, a string, or any other value
_LIST_NUMBER = re.compile(rb'^" *\(?\d{1,9}[.)] +')


class Run(NamedTuple):
    """The last items of a list each repeat the one a period before it."""

    length: int
    start: int  # the offset at which the repeats begin
    counter: int | None = None  # which number field changes


@dataclass(frozen=True, eq=False, repr=False)
class Item:
    previous: "Item | None"
    text: bytes  # as JSON, without whitespace between its parts
    start: int
    end: int
    is_prose: bool  # whether it holds free text

    def and_earlier(self) -> Iterator["Item"]:
        item: Item | None = self
        while item:
            yield item
            item = item.previous

    @functools.cached_property
    def parts(self) -> tuple[bytes, list[bytes], list[bytes]]:
        """The text without anything that could be a counter, the number fields, and the other values."""
        fields: list[bytes] = []
        values: list[bytes] = []

        def blanked(found: re.Match[bytes]) -> bytes:
            if found[2]:
                return found[0]
            if self.text.endswith(b":", 0, found.start()) and found[0][0] in b"-0123456789":
                fields.append(found[0])
                return b"#"
            values.append(_LIST_NUMBER.sub(b'"', found[0]))
            return values[-1]

        return _SCALAR.sub(blanked, self.text), fields, values

    @functools.cached_property
    def runs(self) -> dict[int, Run]:
        """The runs that end with this item, by period."""
        runs: dict[int, Run] = {}
        if (previous := self.previous) is None:
            return runs
        outline, fields, values = self.parts
        for period, earlier in enumerate(itertools.islice(previous.and_earlier(), MAX_CYCLE_ITEMS), 1):
            if earlier.parts[0] != outline:
                continue
            changed = [index for index, field in enumerate(fields) if field != earlier.parts[1][index]]
            if len(changed) > 1 or (changed and len(fields) + len(values) == 1):
                continue  # a series
            run = previous.runs.get(period)
            if run is None or (changed and run.counter not in (None, changed[0])):
                run = Run(0, previous.end)
            runs[period] = Run(run.length + 1, run.start, changed[0] if changed else run.counter)
        return runs

    @functools.cached_property
    def gist(self) -> bytes:
        return _gist(self.text)

    def open_runs(self, text: bytearray, start: int, end: int) -> dict[int, Run]:
        """The runs, even of no items yet, that the unfinished item `text[start:end]` after this one may lengthen."""
        gist = _gist(text[start : min(end, start + COMPARED_BYTES)])
        recent = enumerate(itertools.islice(self.and_earlier(), MAX_CYCLE_ITEMS), 1)
        return {
            period: self.runs.get(period, Run(0, self.end)) for period, item in recent if item.gist.startswith(gist)
        }


def repeats_start(text: bytearray, passage: int, at_least: int) -> int:
    """Where the longest end of the text begins that has come shortly before in this passage. It never moves back."""
    start = max(at_least, passage + 1, len(text) - MAX_REPEAT_BYTES)
    if start >= len(text) or period_of(text, passage, start):
        return min(start, len(text))
    end = len(text)  # the repeats have broken off, and any new ones are short, so look from the end
    while end - 1 > start and period_of(text, passage, end - 1):
        end -= 1
    return end


def period_of(text: bytearray, passage: int, start: int) -> int | None:
    """How far back `text[start:]` last occurred."""
    earlier = text.rfind(text[start:], max(passage, start - MAX_CYCLE_BYTES), len(text) - 1)
    return start - earlier if earlier >= 0 else None


def _gist(text: bytes | bytearray) -> bytes:
    """Without all that a counter or spacing could change. Repeats have one gist, though other items may share it."""
    return bytes(text).replace(b"\\n", b"").translate(None, b'0123456789eE.()+-,"\\ \t\r\n')
