"""The fewest tokens that spell a text, worked out from its last byte to its first.

The endings of one answer share all but their start, and so do their results. A new ending costs only its new bytes.
"""

from minigen.automata.ropes import Rope
from minigen.automata.trie import Trie
from minigen.core.memo import meter

IMPOSSIBLE = 1 << 60


class Suffix:
    """A text as its first `byte` and the `rest`. It takes `count` tokens: `token`, and then those of `after`."""

    __slots__ = ("byte", "rest", "count", "token", "after")

    def __init__(self, byte: int, rest: "Suffix | None", count: int) -> None:
        self.byte, self.rest, self.count = byte, rest, count
        self.token, self.after = 0, rest

    def tokens(self) -> tuple[int, ...]:
        """None at all if the text cannot be spelled."""
        found, suffix = [], self
        while suffix.after and suffix.count < IMPOSSIBLE:
            found.append(suffix.token)
            suffix = suffix.after
        return tuple(found)


END = Suffix(-1, None, 0)


class Speller:
    def __init__(self, root: Trie) -> None:
        self._root = root
        self._known: dict[tuple[Rope, Suffix], Suffix] = {}  # for a rope and what follows it

    def of_text(self, text: bytes, suffix: Suffix = END) -> Suffix:
        for byte in reversed(text):
            meter.work(200)
            suffix = Suffix(byte, suffix, IMPOSSIBLE)
            node, place = self._root, suffix
            while place.rest and place.byte in node.children:
                node, place = node.children[place.byte], place.rest
                if node.ended and place.count + 1 < suffix.count:
                    suffix.count, suffix.after = place.count + 1, place
                    suffix.token = node.ended[-1]  # a SentencePiece word rather than its byte token
        return suffix

    def of_rope(self, whole: Rope) -> Suffix:
        suffix = END
        stack: list[tuple[Rope, Suffix | None]] = [(whole, None)]  # a rope comes up again, with what followed it
        while stack:
            rope, followed_by = stack.pop()
            if followed_by:
                self._known[rope, followed_by] = suffix
            elif (rope, suffix) in self._known:
                suffix = self._known[rope, suffix]
            else:
                stack += [(rope, suffix), *[(half, None) for half in rope.halves]]
                suffix = self.of_text(rope.data, suffix)
        return suffix
