"""The text of an answer, as it grows: stop strings, and what a stream may already show."""

import codecs
from collections.abc import Sequence


class Output:
    """`data` holds the tokens' bytes and may be written over. `pieces` only grows, by whole characters."""

    def __init__(self, stop: Sequence[str], strips_space: bool) -> None:
        self.data = bytearray()
        self.pieces: list[str] = []
        self.released = 0  # how much of `data` is in `pieces`
        self.stop_at: int | None = None  # where a stop string starts, if the last token completed one
        self._stop = [text.encode() for text in stop]
        self._strips_space = strips_space

    def write(self, start: int, text: bytes) -> None:
        self.data[start:] = text
        found = [self.data.find(stop, max(start - len(stop) + 1, self._first())) for stop in self._stop]
        self.stop_at = min((at for at in found if at >= 0), default=None)

    def release(self, end: int, final: bool = False) -> None:
        """Hand on the text before `end`, less what is or may yet be a stop string, or is part of a character."""
        end = end if self.stop_at is None else min(end, self.stop_at)
        for stop in () if final else self._stop:
            starts = range(max(len(self.data) - len(stop) + 1, self.released), end)
            end = next((at for at in starts if stop.startswith(self.data[at:])), end)
        start = max(self.released, self._first())
        text, used = codecs.utf_8_decode(self.data[start:end], "replace", final)
        if text:
            self.released = start + used
            self.pieces.append(text)

    def _first(self) -> int:
        return int(self._strips_space and self.data.startswith(b" "))
