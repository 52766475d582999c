"""Where a text stands in its JSON: which arrays are open, what they hold, and whether this is a key.

The guide has already checked the text, so this only has to watch brackets, commas and quotes. A cursor is an
immutable value that shares its items with the cursors before it.
"""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from minigen.policies.repeats import Item, compact

_STRUCTURE = re.compile(rb'[][{}:,"\\]')
_KEY = re.compile(rb'\s*"((?:[^"\\]|\\.)*)"')
_UNFINISHED_END = re.compile(rb"\\(u[dD][89abAB]\w\w\\?)?(u\w{0,3})?$|[-+.eE]+$")  # of an escape or a number


class Frame(NamedTuple):
    """An open array or object."""

    is_array: bool
    start: int  # where its current member began
    last: Item | None = None  # the item before that one


class Cursor(NamedTuple):
    frames: tuple[Frame, ...] = ()
    string_start: int | None = None
    in_key: bool = False  # from an object's brace or comma to the colon
    escaped: int = -1  # the offset of the byte after the last backslash
    last_free: int = -1  # an offset in the last string in which the model was free to write any words
    end: int | None = None  # of the outermost array or object, once it has closed

    def advance(
        self, text: bytes | bytearray, start: int, is_free_string: Callable[[int], bool] = lambda _: False
    ) -> "Cursor":
        """The cursor at the end of `text`, given that this one stands at `start`."""
        cursor = self
        for found in _STRUCTURE.finditer(text, start):
            if cursor.end is None and found.start() != cursor.escaped:
                cursor = cursor._noting(found.start(), is_free_string)._after(found[0], found.end(), text)
        return cursor._noting(len(text), is_free_string)

    def _noting(self, offset: int, is_free_string: Callable[[int], bool]) -> "Cursor":
        is_news = self.string_start is not None and not self.is_in_free_string and is_free_string(offset)
        return self._replace(last_free=offset) if is_news else self

    def place(self, text: bytes | bytearray) -> str:
        """For a reader, such as `$.stops[2].name, in a string`."""
        path = "$"
        for depth, frame in enumerate(self.frames, 1):
            if frame.is_array:
                path += f"[{len(list(frame.last.and_earlier())) if frame.last else 0}]"
            elif not (self.in_key and depth == len(self.frames)) and (key := _KEY.match(text, frame.start)):
                path += "." + key[1].decode(errors="replace")
        if self.in_key:
            return f"{path}, at a key"
        return path if self.string_start is None else f"{path}, in a string"

    def _after(self, mark: bytes | bytearray, offset: int, text: bytes | bytearray) -> "Cursor":
        match bytes(mark):
            case b"\\":
                return self._replace(escaped=offset)
            case b'"':
                return self._replace(string_start=offset if self.string_start is None else None)
            case _ if self.string_start is not None:
                return self
            case b"[" | b"{":
                return self._replace(frames=(*self.frames, Frame(mark == b"[", offset)), in_key=mark == b"{")
            case b"]" | b"}":
                outer = self.frames[:-1]
                return self._replace(frames=outer, in_key=False, end=None if outer else offset)
            case b":":
                return self._replace(in_key=False)
        is_array, start, last = self.frames[-1]
        if is_array:
            written = text[start : offset - 1].rstrip()
            last = Item(last, compact(written), start, start + len(written), has_free_text=self.last_free >= start)
        return self._replace(frames=(*self.frames[:-1], Frame(is_array, offset, last)), in_key=not is_array)

    @property
    def is_in_free_string(self) -> bool:
        return self.string_start is not None and self.last_free >= self.string_start

    def arrays(self) -> list[tuple[int, Item]]:
        """For each open array that has an item, outermost first: where its next one began, and its last."""
        return [(frame.start, frame.last) for frame in self.frames if frame.last]


def partial_value(start: str) -> Any:
    """The value of the start of a JSON text, with all that is open closed. A member with no value yet is left out."""
    text = start.encode()
    cursor = Cursor().advance(text, 0)
    quote = b"" if cursor.string_start is None else b'"'
    closers = b"".join(b"]" if frame.is_array else b"}" for frame in reversed(cursor.frames))
    attempts = [text + quote, _UNFINISHED_END.sub(b"", text) + quote]
    if re.search(rb"\\u[dD][89abAB]\w\w$", text):  # half of a surrogate pair parses, but is not a character yet
        del attempts[0]
    if cursor.frames:
        attempts.append(text[: cursor.frames[-1].start].removesuffix(b","))
    for attempt in attempts:
        with contextlib.suppress(ValueError):
            return json.loads(attempt + closers)
    return None
