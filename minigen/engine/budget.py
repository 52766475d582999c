"""What it costs to finish, in tokens: a known ending of the state, spelled with the fewest tokens.

That is an upper bound with a witness. The engine never leaves a state whose ending fits the budget for one whose
ending does not, so an answer can always be completed. Far from the limit, the check is one comparison.
"""

import functools

from minigen.automata.masks import Masker
from minigen.automata.ropes import Rope


class Budget:
    def __init__(self, masker: Masker) -> None:
        self._walker = masker.walker.lexemes
        self.spell = functools.lru_cache(maxsize=64)(self._spell)

    def fits(self, ending: Rope | None, room: int) -> bool:
        if ending is None or ending.size > room * self._walker.longest:
            return False
        return ending.size <= room or len(self.spell(ending.text())) <= room  # each of its bytes has a token

    def _spell(self, text: bytes) -> tuple[int, ...]:
        """The fewest tokens that spell a text, or none if it cannot be spelled."""
        best = {len(text): (0, 0, 0)}  # start -> (tokens from there on, the first of them, where that ends)
        for start in reversed(range(len(text))):
            node = self._walker.root
            for end, byte in enumerate(text[start : start + self._walker.longest], start + 1):
                if byte not in node.children:
                    break
                node = node.children[byte]
                if node.ended and end in best and (start not in best or best[end][0] < best[start][0]):
                    best[start] = (best[end][0] + 1, node.ended[-1], end)  # a SentencePiece word over its byte token
        tokens, at = [], 0
        while at in best and at < len(text):
            _, token, at = best[at]
            tokens.append(token)
        return tuple(tokens)
