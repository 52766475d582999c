"""Guessing the next few tokens, so that one forward pass can confirm several.

A guess comes from text that the constraint forces, or from what followed the same tokens earlier in the prompt or
the answer. The model still chooses every token, so a bad guess costs time and never changes the answer. Each kind of
guess keeps a hit rate for its request, and a draft stops where the chance of getting that far is too low to pay.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minigen.automata.edges import first_bytes
from minigen.core.terms import EMPTY, EPSILON, Term, derive
from minigen.engine.answer import Answer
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

    def __init__(self, prompt: Sequence[int], answer: Answer) -> None:
        self._prompt, self._answer = "".join(map(chr, prompt)), answer
        self._hits = [prior * PRIOR_WEIGHT for prior in (PRIORS_IN_JSON if answer.trail[0].cursor else PRIORS)]
        self._tries = [PRIOR_WEIGHT] * len(PRIORS)
        self._guesses: list[Guess] = []  # of the last draft, and one more that was not worth feeding

    def draft(self, limit: int) -> list[Point]:
        """The points that the answer is likely to reach next."""
        answer, chance = self._answer, 1.0
        self._guesses, draft = [], list[Point]()
        text = bytes(answer.output.data[: answer.trail[-1].size])
        while len(draft) < min(limit, MAX_DRAFT) and (found := self._best_guess(answer.trail + draft, text)):
            guess, point = found
            self._guesses.append(guess)
            chance *= self._hits[guess.kind] / self._tries[guess.kind]
            if chance < (MIN_LATER_CHANCE if draft else MIN_CHANCE) or (point.state and point.state.term is EPSILON):
                break
            draft.append(point)
            text += answer.vocabulary.tokens[guess.token]
        return draft

    def record(self, index: int, token: int | None) -> None:
        """Learn from what the model chose at a position of the last draft."""
        for guess in self._guesses[index : index + 1]:
            self._hits[guess.kind] += guess.token == token
            self._tries[guess.kind] += 1

    def _best_guess(self, trail: Sequence[Point], text: bytes) -> tuple[Guess, Point] | None:
        pieces = self._answer.vocabulary.tokens
        for guess in self._candidates(trail):
            if guess.token < len(pieces) and pieces[guess.token]:
                point = trail[-1].then(guess.token, text + pieces[guess.token], self._answer.masker)
                if point.state or not self._answer.masker:
                    return guess, point
        return None

    def _candidates(self, trail: Sequence[Point]) -> Iterator[Guess]:
        """Candidates for the token after a trail, best first. The constraint may forbid some."""
        yield from (Guess(token, FORCED) for token in trail[-1].forced[:1])
        copied = self._copied(self._prompt + "".join([chr(point.token) for point in trail[1:]]))
        state = trail[-1].state
        forced = _forced_text(state.term) if state else b""
        if forced and self._answer.budget:
            # An earlier copy shows how the model likes to cut the same text into tokens.
            yield from (Guess(guess.token, FORCED) for guess in copied if guess.kind > 1)
            yield from (Guess(token, FORCED) for token in self._answer.budget.spell(forced)[:1])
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
