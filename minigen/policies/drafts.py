"""Guessing the next few tokens, so that one forward pass can confirm several.

A guess comes from text that the constraint forces, or from what followed the same tokens earlier in the prompt or
the answer. The model still chooses every token, so a bad guess costs only time. Each kind of guess keeps a hit rate for
its request, and a step takes the guesses of all its rows that pay for the rows they add.
"""

import functools
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from minigen.core.job import Job, Point
from minigen.policies.forcing import END, forced_at
from minigen.policies.usual import UsualTokens

MAX_MATCH = 6  # a longer match is no better a sign
MAX_CANDIDATES = 8
WINDOW = 1024  # tokens of the answer that are searched
FORCED = 0  # the kind of a forced guess; that of a copied one is the length of its match
PRIOR_WEIGHT = 3
PRIORS = (0.9, 0.1, 0.2, 0.35, 0.55, 0.7, 0.85)
PRIORS_IN_JSON = (0.9, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9)  # structured answers mostly repeat and copy


class Guess(NamedTuple):
    token: int
    kind: int


class Drafter:
    """Tokens are held as the characters of a string, which makes n-gram lookup a call to `str.rfind`."""

    def __init__(self, job: Job, usual: UsualTokens | None, is_json: bool) -> None:
        self._prompt_tokens, self._usual = job.prompt, usual
        self._hits = [prior * PRIOR_WEIGHT for prior in (PRIORS_IN_JSON if is_json else PRIORS)]
        self._tries = [PRIOR_WEIGHT] * len(PRIORS)
        self._guesses: dict[int, Guess] = {}  # by position: the last draft, and one more that was too unlikely

    @functools.cached_property
    def _prompt(self) -> str:
        return _as_string(self._prompt_tokens)

    def draft(self, job: Job, limit: int, min_chance: float) -> list[float]:
        """Put the likely next points on the trail. Returns the chance that the answer gets as far as each."""
        self._learn(job)
        point, chance, chances = job.last, 1.0, list[float]()
        history = self._prompt + _as_string(
            job.cache.tokens[max(len(job.prompt), job.length - WINDOW) : job.length - 1]
        )
        history += chr(point.token) if point.position else ""
        while len(chances) < limit and (guess := self._best_guess(job, point, history)):
            self._guesses[point.position + 1] = guess
            chance *= self._hits[guess.kind] / self._tries[guess.kind]
            if chance < min_chance:
                break
            point = job.extend(point, guess.token)
            if point.done or forced_at(point).tokens == (END,):
                break
            chances.append(chance)
            history += chr(guess.token)
        return chances

    def _learn(self, job: Job) -> None:
        """Compare the last guesses with what the model has chosen since."""
        guesses, self._guesses = self._guesses, {}
        for position, guess in guesses.items():
            if position > job.last.position:
                break
            self._tries[guess.kind] += 1
            if job.trail[position].token != guess.token:
                break
            self._hits[guess.kind] += 1

    def _best_guess(self, job: Job, point: Point, history: str) -> Guess | None:
        pieces = job.vocabulary.tokens
        for guess in self._candidates(point, history):
            has_text = guess.token < len(pieces) and pieces[guess.token]
            if has_text and job.guide.advance(point.state, guess.token) is not None:
                return guess
        return None

    def _candidates(self, point: Point, history: str) -> Iterator[Guess]:
        """Candidates for the token after a point, best first. The constraint may forbid some."""
        yield from (Guess(token, FORCED) for token in forced_at(point).tokens[:1])
        usual = self._usual
        if not usual or not (text := usual.guide.forced_text(point.state)):
            yield from _copied(history)
            return
        if len(usual.guide.spell(text)) == 1:  # a last token may take in what follows, and an earlier copy shows how
            yield from (Guess(guess.token, FORCED) for guess in _copied(history) if guess.kind > 1)
        for longer in (text + b":", text):  # after a key comes a colon
            if (token := usual.first_token(longer)) is not None:
                yield Guess(token, FORCED)


def worth_feeding(
    chances: Sequence[list[float]], rows: int, cost: Callable[[int, int], float], margin: float
) -> list[int]:
    """How much of each draft to add to a step of this many rows.

    The profit is the tokens that the drafts should bring, less those that plain steps would make in the added time.
    It must be more than `margin` tokens a row.
    """
    likeliest = sorted(((chance, owner) for owner, own in enumerate(chances) for chance in own), reverse=True)
    best_profit, best_count, expected = margin * rows, 0, 0.0
    for count, (chance, _) in enumerate(likeliest, 1):
        expected += chance
        profit = expected - rows * (cost(rows, count) - 1)
        if profit > best_profit:
            best_profit, best_count = profit, count
    owners = [owner for _, owner in likeliest[:best_count]]
    return [owners.count(owner) for owner in range(len(chances))]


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


def _as_string(tokens: Sequence[int]) -> str:
    """The same as joining `chr` of each, in a fifth of the time."""
    return array("i", tokens).tobytes().decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")
