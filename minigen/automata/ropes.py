"""An ending's text as a tree of short pieces, so that the endings of successive states share all but their start."""

from collections.abc import Iterator

from minigen.core.memo import memo, tabled

MAX_LEAF = 64


class Rope:
    """A leaf has `data`, and any other rope two halves. `size` counts bytes, and `length` characters."""

    __slots__ = ("size", "length", "data", "halves")

    def __init__(self, size: int, length: int, data: bytes, halves: tuple["Rope", ...] = ()) -> None:
        self.size, self.length, self.data, self.halves = size, length, data, halves

    def pieces(self) -> Iterator[bytes]:
        stack = [self]
        while stack:
            rope = stack.pop()
            if rope.halves:
                stack += reversed(rope.halves)
            else:
                yield rope.data

    def text(self) -> bytes:
        return b"".join(self.pieces())

    def starts_with(self, text: bytes) -> bool:
        for piece in self.pieces():
            if len(piece) >= len(text):
                return piece.startswith(text)
            if not text.startswith(piece):
                break
            text = text[len(piece) :]
        return False

    def without_first(self, size: int) -> "Rope":
        rope, later = self, []
        while rope.halves and size:
            first, second = rope.halves
            if size < first.size:
                later.append(second)
                rope = first
            else:
                rope, size = second, size - first.size
        return join(rope_of(rope.data[size:]) if size else rope, *reversed(later))


NO_TEXT = Rope(0, 0, b"")


def rope_of(data: bytes, length: int = 0) -> Rope:
    halves = _halves(data) if len(data) > MAX_LEAF else ()
    return Rope(len(data), length, b"" if halves else data, halves)


@tabled
def _halves(data: bytes) -> tuple[Rope, Rope]:
    """Cut at a distance from the end that a shorter text with the same end would choose too."""
    cut = len(data) - _power_of_two_below(len(data))
    return rope_of(data[:cut]), rope_of(data[cut:])


def join(*ropes: Rope) -> Rope:
    result = NO_TEXT
    for rope in reversed(ropes):
        size, length = rope.size + result.size, rope.length + result.length
        if size == rope.size:
            result = rope
        elif size <= MAX_LEAF:
            result = Rope(size, length, rope.data + result.data)
        elif rope.size:
            result = Rope(size, length, b"", (rope, result))
    return result


@memo
def repeated(rope: Rope, count: int) -> Rope:
    if count < 2:
        return rope if count else NO_TEXT
    last = _power_of_two_below(count)
    return join(repeated(rope, count - last), repeated(rope, last))


def _power_of_two_below(number: int) -> int:
    return 1 << ((number - 1).bit_length() - 1)
