"""The fewest tokens that write a text, worked out from its last byte to its first.

The completions of one answer share all but their start, and so do their results. A new one costs only its new bytes.
"""

from minigen.automata.texts import Text
from minigen.core.memo import cache_budget
from minigen.masks.trie import Trie

IMPOSSIBLE = 1 << 60
SUFFIX_BYTES = 80


class Suffix:
    """A text as its first `byte` and the `rest`. It takes `count` tokens: `token`, and then those of `after`."""

    __slots__ = ("byte", "rest", "count", "token", "after")

    def __init__(self, byte: int, rest: "Suffix | None", count: int) -> None:
        self.byte, self.rest, self.count = byte, rest, count
        self.token, self.after = 0, rest

    def tokens(self) -> tuple[int, ...]:
        """None at all if the text cannot be written."""
        found, suffix = [], self
        while suffix.after and suffix.count < IMPOSSIBLE:
            found.append(suffix.token)
            suffix = suffix.after
        return tuple(found)


NO_SUFFIX = Suffix(-1, None, 0)


class FewestTokens:
    def __init__(self, root: Trie) -> None:
        self._root = root
        self._known: dict[tuple[Text, Suffix], Suffix] = {}  # for a part of a completion and what follows it
        cache_budget.watch(self)

    def cache_clear(self) -> None:
        self._known = {}

    def of_text(self, text: bytes, suffix: Suffix = NO_SUFFIX) -> Suffix:
        cache_budget.spend(SUFFIX_BYTES * len(text))
        for byte in reversed(text):
            suffix = Suffix(byte, suffix, IMPOSSIBLE)
            node, place = self._root, suffix
            while place.rest and place.byte in node.children:
                node, place = node.children[place.byte], place.rest
                if node.ended and place.count + 1 < suffix.count:
                    suffix.count, suffix.after = place.count + 1, place
                    suffix.token = node.ended[-1]  # a SentencePiece word rather than its byte token
        return suffix

    def of_completion(self, whole: Text) -> Suffix:
        known, suffix = self._known, NO_SUFFIX
        stack: list[tuple[Text, Suffix | None]] = [(whole, None)]  # a part comes up again, with what followed it
        while stack:
            part, followed_by = stack.pop()
            if followed_by:
                known[part, followed_by] = suffix
            elif (part, suffix) in known:
                suffix = known[part, suffix]
            else:
                stack += [(part, suffix), *[(half, None) for half in part.halves]]
                suffix = self.of_text(part.data, suffix)
        return suffix
