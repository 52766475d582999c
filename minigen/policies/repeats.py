"""What repeats: items that cycle in a list, and a phrase that cycles in a text. This only looks; `loops.py` acts."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

MAX_CYCLE_ITEMS, MAX_CYCLE_BYTES = 64, 2048  # so that a token's cost does not grow with the answer
FIRST_LOOK_BYTES = 256  # of an unfinished item, for the same reason

_STRING_OR_SPACE = re.compile(rb'("(?:[^"\\]|\\.)*"?)|\s+')
# At the start of an item, or of a string in it: a list number, or at the very end what may become one.
_LIST_NUMBER = re.compile(rb'(^"?|(?<=[:,\[])")(?: *\(?\d{1,9}[.)] +| *\(?\d{0,9}[.)]?\Z)')


class Run(NamedTuple):
    """From the offset `start` on, a list or a text has only repeated what came a `period` before."""

    start: int
    period: int = 0  # in items or in bytes
    items: int = 0  # how many there are after `start`


@dataclass(frozen=True, eq=False, repr=False)
class Item:
    previous: "Item | None"
    text: bytes  # without whitespace between its parts
    start: int
    end: int
    has_free_text: bool

    def and_earlier(self) -> Iterator["Item"]:
        item: Item | None = self
        while item:
            yield item
            item = item.previous

    @functools.cached_property
    def unnumbered(self) -> bytes:
        return _unnumbered(self.text + b",")[:-1]  # with the comma, a number at the end is whole

    @functools.cached_property
    def runs(self) -> dict[int, Run]:
        """The runs that end with this item, by period."""
        before = self.previous.next_in_runs() if self.previous else ()
        return {
            run.period: run._replace(items=run.items + 1) for run, item in before if item.unnumbered == self.unnumbered
        }

    def next_in_runs(self) -> Iterator[tuple[Run, "Item"]]:
        """For each cycle with free text that ends here: its run, even of no items yet, and what would continue it."""
        has_free_text = False
        for period, item in enumerate(itertools.islice(self.and_earlier(), MAX_CYCLE_ITEMS), 1):
            if has_free_text := has_free_text or item.has_free_text:
                yield self.runs.get(period, Run(self.end, period)), item

    def open_runs(self, text: bytearray, start: int, end: int) -> list[Run]:
        """The runs that the unfinished item `text[start:end]` after this one is continuing, the longest first."""
        candidates = list(self.next_in_runs())
        for stop in (min(end, start + FIRST_LOOK_BYTES), end):
            begun = _unnumbered(compact(text[start:stop])) if candidates else b""
            candidates = [(run, item) for run, item in candidates if item.unnumbered.startswith(begun)]
        return sorted(run for run, _ in candidates)


def compact(text: bytes | bytearray) -> bytes:
    return _STRING_OR_SPACE.sub(rb"\1", bytes(text))


def _unnumbered(text: bytes) -> bytes:
    return _LIST_NUMBER.sub(rb"\1", text)


def phrase_run(text: bytearray, passage: int, before: Run, new: int) -> Run:
    """The longest end of the text that has come before in its passage. `before` was that up to the offset `new`."""

    def run_from(start: int) -> Run | None:
        earlier = text.rfind(text[start:], max(passage, start - MAX_CYCLE_BYTES), len(text) - 1)
        return Run(start, start - earlier) if earlier >= 0 else None

    if before.period and text.startswith(text[new:], new - before.period):
        return before
    if before.start < len(text) and (same_start := run_from(before.start)):
        return same_start
    run = Run(len(text))  # the repeats have broken off, and any new ones are short, so look from the end
    while run.start > before.start and (longer := run_from(run.start - 1)):
        run = longer
    return run
