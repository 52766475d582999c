"""Guessing the next few tokens, so that one forward pass can confirm several.

A guess comes from text that the constraint forces, or from what followed the same tokens earlier in the prompt or
the answer. The model still chooses every token, so a bad guess costs time and never changes the answer. Each kind of
guess keeps a hit rate for its request, and a draft stops where the chance of getting that far is too low to pay.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minigen.constraint.masks import first_bytes
from minigen.constraint.terms import EMPTY, Term, derive
from minigen.engine.budget import Budget
from minigen.engine.trail import Point

MAX_DRAFT = 15
MIN_CHANCE, MIN_LATER_CHANCE = 0.3, 0.12  # the first drafted token costs more time than each later one
MAX_MATCH = 6  # a longer match is no better a sign
MAX_CANDIDATES = 8
FORCED = 0  # the kind of a forced guess; that of a copied one is the length of its match
PRIOR_WEIGHT = 3
PRIORS = (0.9, 0.1, 0.2, 0.35, 0.55, 0.7, 0.85)
PRIORS_IN_JSON = (0.9, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9)  # structured answers mostly repeat and copy


class Guess(NamedTuple):
    token: int
    kind: int


class Drafter:
    """Tokens are held as the characters of a string, which makes n-gram lookup a call to `str.rfind`."""

    def __init__(self, prompt: Sequence[int], is_json: bool, budget: Budget | None) -> None:
        self._prompt = "".join(map(chr, prompt))
        self._budget = budget
        self._hits = [prior * PRIOR_WEIGHT for prior in (PRIORS_IN_JSON if is_json else PRIORS)]
        self._tries = [PRIOR_WEIGHT] * len(PRIORS)

    def chance(self, guess: Guess) -> float:
        return self._hits[guess.kind] / self._tries[guess.kind]

    def record(self, guess: Guess, hit: bool) -> None:
        self._hits[guess.kind] += hit
        self._tries[guess.kind] += 1

    def guesses(self, trail: Sequence[Point]) -> Iterator[Guess]:
        """Candidates for the token after a trail, best first. The constraint may forbid some."""
        yield from (Guess(token, FORCED) for token in trail[-1].forced[:1])
        copied = self._copied(self._prompt + "".join([chr(point.token) for point in trail[1:]]))
        state = trail[-1].state
        forced = _forced_text(state) if state else b""
        if forced and self._budget:
            # An earlier copy shows how the model likes to cut the same text into tokens.
            yield from (Guess(guess.token, FORCED) for guess in copied if guess.kind > 1)
            yield from (Guess(token, FORCED) for token in self._budget.spell(forced)[:1])
        else:
            yield from copied

    @staticmethod
    def _copied(history: str) -> Iterator[Guess]:
        """What followed earlier occurrences of the last tokens: longest match first, then most recent."""
        longest = 0
        while longest < MAX_MATCH and history.rfind(history[-longest - 1 :], 0, -1) >= 0:
            longest += 1
        for length in range(longest, 0, -1):
            end = len(history) - 1
            for _ in range(MAX_CANDIDATES):
                if (at := history.rfind(history[-length:], 0, end)) < 0:
                    break
                end = at + length - 1
                yield Guess(ord(history[at + length]), length)


def _forced_text(state: Term) -> bytes:
    """The bytes that must come next, if no space is put before a colon."""
    text = bytearray()
    while len(text) < 32 and not state.nullable:
        options = first_bytes(state)
        if options == frozenset(b": \n"):
            options = frozenset(b":")
        if len(options) != 1 or (state := derive(state, min(options))) is EMPTY:
            break
        text += bytes(options)
    return bytes(text)
