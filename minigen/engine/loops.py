"""Finding loops in JSON: items that cycle in an array, and a phrase that cycles in a string.

These functions only look at text. `cuts` says where an answer might be closed instead, and `settled` how much of it
no later cut can reach. The thresholds are cautious, as real data repeats too; docs/budgets.md explains them.
"""

import bisect
from collections.abc import Iterator

from minigen.engine.cursor import Cursor, Frame, Item, compact

REPEATS = 3  # a cycle is a loop once it has come this many more times
MIN_PLAIN_ITEMS = 64  # and, if it holds only numbers, labels and the like, once the repeats are this many items
MIN_STRING_BYTES = 96  # and, in a string, once they are this many bytes
MAX_CYCLE_ITEMS, MAX_CYCLE_BYTES = 64, 1024

Cut = tuple[int, bytes]  # keep the text before this offset, then write this bracket or quote


def cuts(text: bytearray, cursor: Cursor, token_start: int) -> Iterator[Cut]:
    """Where to end a loop that the last token has confirmed, best first."""
    for frame in cursor.arrays():
        if frame.start > token_start:  # an item has just ended
            for period in range(1, min(len(frame.items) // (REPEATS + 1), MAX_CYCLE_ITEMS) + 1):
                repeated = _repeated_items(frame.items, period)
                for count in range(repeated, _items_needed(frame.items[-period:]) - 1, -1):
                    yield frame.items[-count - 1].end, b"]"
    if cursor.string_start is not None and len(text) - cursor.string_start > MIN_STRING_BYTES:
        earlier = _last_seen(text, cursor.string_start, MIN_STRING_BYTES)
        if earlier >= 0:
            period = len(text) - MIN_STRING_BYTES - earlier
            needed = max(REPEATS * period, MIN_STRING_BYTES)
            lengths = range(min(len(text) - cursor.string_start - period, 2 * needed) + 1)
            repeated = bisect.bisect(lengths, False, key=lambda n: not text.endswith(text[-n - period : -period])) - 1
            for count in range(repeated, needed - 1, -1):
                yield len(text) - count, b'"'


def duplicate(text: bytes, cursor: Cursor) -> Frame | None:
    """The array in which `text`, which the guide has ruled out, is copying an item with prose in it."""
    for frame in reversed(cursor.arrays()):
        written = compact(text[frame.start :])
        if written and any(item.has_prose and item.text.startswith(written[: len(item.text)]) for item in frame.items):
            return frame
    return None


def settled(text: bytearray, cursor: Cursor) -> int:
    """How much of the text is certain to be kept."""
    end = len(text.rstrip())
    if cursor.string_start is not None:
        start = cursor.string_start
        end = len(text) - bisect.bisect(
            range(1, len(text) - start), False, key=lambda n: _last_seen(text, start, n) < 0
        )
    for frame in reversed(cursor.arrays()):
        written = compact(text[frame.start : end])  # an inner cut may yet turn this item into a repeat
        for period, item in enumerate(reversed(frame.items), 1):
            if item.text.startswith(written):
                repeated = _repeated_items(frame.items, period) if period <= MAX_CYCLE_ITEMS else 0
                end = min(end, frame.items[-repeated - 1].end)
    return end


def _items_needed(cycle: tuple[Item, ...]) -> int:
    return max(REPEATS * len(cycle), 0 if any(item.has_prose for item in cycle) else MIN_PLAIN_ITEMS)


def _repeated_items(items: tuple[Item, ...], period: int) -> int:
    """How many of the last items each equal the one `period` before. Counting stops at what a cut could drop."""
    most = min(len(items) - period, max(REPEATS * period, MIN_PLAIN_ITEMS))
    return next((count for count in range(most) if items[-1 - count].text != items[-1 - count - period].text), most)


def _last_seen(text: bytearray, start: int, length: int) -> int:
    """Where the last `length` bytes occurred before in this string, or -1."""
    return text.rfind(text[-length:], max(start, len(text) - length - MAX_CYCLE_BYTES), len(text) - 1)
