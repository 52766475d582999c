"""A completion's text as a tree of short pieces, so that those of successive states share all but their start."""

from collections.abc import Iterator

from minigen.core.memo import memo

MAX_LEAF = 64


class Text:
    """A leaf has `data`, and any other text two halves. `size` counts bytes, and `length` characters."""

    __slots__ = ("size", "length", "data", "halves")

    def __init__(self, size: int, length: int, data: bytes, halves: tuple["Text", ...] = ()) -> None:
        self.size, self.length, self.data, self.halves = size, length, data, halves

    def pieces(self) -> Iterator[bytes]:
        stack = [self]
        while stack:
            node = stack.pop()
            if node.halves:
                stack += reversed(node.halves)
            else:
                yield node.data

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

    def without_first(self, size: int) -> "Text":
        text, later = self, []
        while text.halves and size:
            first, second = text.halves
            if size < first.size:
                later.append(second)
                text = first
            else:
                text, size = second, size - first.size
        return join(text_of(text.data[size:]) if size else text, *reversed(later))


NO_TEXT = Text(0, 0, b"")


def text_of(data: bytes, length: int = 0) -> Text:
    halves = _halves(data) if len(data) > MAX_LEAF else ()
    return Text(len(data), length, b"" if halves else data, halves)


@memo
def _halves(data: bytes) -> tuple[Text, Text]:
    """Cut at a distance from the end that a shorter text with the same end would choose too."""
    cut = len(data) - _power_of_two_below(len(data))
    return text_of(data[:cut]), text_of(data[cut:])


def join(*texts: Text) -> Text:
    result = NO_TEXT
    for text in reversed(texts):
        size, length = text.size + result.size, text.length + result.length
        if size == text.size:
            result = text
        elif size <= MAX_LEAF:
            result = Text(size, length, text.data + result.data)
        elif text.size:
            result = Text(size, length, b"", (text, result))
    return result


@memo
def repeated(text: Text, count: int) -> Text:
    if count < 2:
        return text if count else NO_TEXT
    last = _power_of_two_below(count)
    return join(repeated(text, count - last), repeated(text, last))


def _power_of_two_below(number: int) -> int:
    return 1 << ((number - 1).bit_length() - 1)
