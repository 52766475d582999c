"""Where an answer stands in its JSON: which arrays are open, what they hold, and whether this is a key.

The guide has already checked the text, so this only has to watch brackets, commas and quotes. A cursor is an
immutable value, and rewinding an answer means picking up an earlier one.
"""

import re
from typing import NamedTuple

_STRUCTURE = re.compile(rb'[][{}:,"\\]')
_STRING_OR_SPACE = re.compile(rb'("(?:[^"\\]|\\.)*"?)|\s+')


class Item(NamedTuple):
    text: bytes  # without whitespace between its parts
    end: int
    has_prose: bool


class Frame(NamedTuple):
    """An open array or object."""

    is_array: bool
    start: int  # where its current member began
    items: tuple[Item, ...] = ()


class Cursor(NamedTuple):
    frames: tuple[Frame, ...] = ()
    string_start: int | None = None
    in_key: bool = False  # from an object's brace or comma to the colon
    escaped: int = -1  # the offset of the byte after the last backslash
    last_prose: int = -1  # the last offset at which the model was free to write any words

    def advance(self, text: bytes | bytearray, start: int) -> "Cursor":
        """The cursor at the end of `text`, given that this one stands at `start`."""
        frames, string_start, in_key, escaped, last_prose = self
        for found in _STRUCTURE.finditer(text, start):
            at, mark = found.start(), found[0]
            if at == escaped:
                continue
            if mark == b"\\":
                escaped = at + 1
            elif mark == b'"':
                string_start = at + 1 if string_start is None else None
            elif string_start is not None:
                continue
            elif mark in b"[{":
                frames, in_key = (*frames, Frame(mark == b"[", at + 1)), mark == b"{"
            elif mark in b"]}:":
                frames, in_key = frames if mark == b":" else frames[:-1], False
            elif frames[-1].is_array:
                _, first, items = frames[-1]
                item = Item(compact(text[first:at]), first + len(text[first:at].rstrip()), last_prose >= first)
                frames = (*frames[:-1], Frame(True, at + 1, (*items, item)))
            else:
                in_key = True
        return Cursor(frames, string_start, in_key, escaped, last_prose)

    def arrays(self) -> list[Frame]:
        """The open arrays that have an item already, outermost first."""
        return [frame for frame in self.frames if frame.items]


def compact(text: bytes | bytearray) -> bytes:
    return _STRING_OR_SPACE.sub(rb"\1", bytes(text))
