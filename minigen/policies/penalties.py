"""The repetition, presence and frequency penalties, and `logit_bias`. They change scores before the mask does."""

import re
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

from minigen.core.job import Job, Point, Policy
from minigen.core.sampler import Draw
from minigen.policies.reading import place_of

_WORDS_IN_STRING = re.compile(rb'[^"]*[^][{}:,"\s][^"]*')
_BARE_VALUE = re.compile(rb"\s*[-+.\w]+")


class Strengths(NamedTuple):
    repetition: float
    presence: float
    frequency: float


class Change(NamedTuple):
    tokens: "array[int]"
    amounts: "array[float]"


class Penalties(Policy):
    """Its note is how many tokens count so far. Like the job's text, `counted` is written over after a rewind."""

    first_note = 0

    def __init__(self, strengths: Strengths) -> None:
        self.strengths = strengths
        self.counted: list[int] = []
        # Each distinct token and how often it is in `counted`, so that a draw's cost does not grow with the answer.
        self.ids, self.counts = array("i"), array("f")
        self._index: dict[int, int] = {}

    def note(self, job: Job, before: Point, point: Point) -> int:
        total, place = before.notes[Penalties], place_of(point)
        if place.cursor:  # penalising a quote or a comma would close lists early, and penalising a key would drop it
            content = _BARE_VALUE if place.cursor.string_start is None else _WORDS_IN_STRING
            if place.cursor.in_key or not content.fullmatch(job.text, before.size):
                return total
        elif place.stage == "call":
            return total
        if point.token not in self._index:
            self._index[point.token] = len(self.ids)
            self.ids.append(point.token)
            self.counts.append(0)
        counts = self._counts_of_first(total)
        counts[self._index[point.token]] += 1
        self.counts, self.counted[total:] = counts, [point.token]
        return total + 1

    def shape(self, job: Job, point: Point, draw: Draw) -> Draw:
        total, place = point.notes[Penalties], place_of(point)
        if not total or place.stage == "call" or (place.cursor and place.cursor.in_key):
            return draw
        change = Change(self.ids[:], self._counts_of_first(total))
        return draw._replace(extras={**draw.extras, "penalties": change, "strengths": self.strengths})

    def _counts_of_first(self, total: int) -> "array[float]":
        counts = self.counts[:]
        for token in self.counted[total:]:
            counts[self._index[token]] -= 1
        return counts


class Bias(Policy):
    def __init__(self, amounts: Mapping[int, float]) -> None:
        self.bias = Change(array("i", amounts), array("f", amounts.values()))

    def shape(self, job: Job, point: Point, draw: Draw) -> Draw:
        return draw._replace(extras={**draw.extras, "bias": self.bias})


def adjust(scores: mx.array, draws: Sequence[Draw]) -> mx.array:
    """Few tokens are touched, so those of all rows are gathered, changed and scattered back together."""
    if found := _gather(draws, "penalties"):
        rows, tokens, counts = found
        strengths = [list(draw.extras.get("strengths", (1, 0, 0))) for draw in draws]
        factor, presence, frequency = mx.array(strengths, mx.float32)[rows].T
        old = scores[rows, tokens]
        new = mx.where(old > 0, old / factor, old * factor) - (presence + frequency * counts)
        scores[rows, tokens] = mx.where(counts > 0, new, old)
    if found := _gather(draws, "bias"):
        rows, tokens, amounts = found
        scores = scores.at[rows, tokens].add(amounts)
    return scores


def _gather(draws: Sequence[Draw], name: str) -> list[mx.array]:
    """The rows, tokens and amounts of one kind of change, or nothing if no draw has it."""
    rows, tokens, amounts = array("i"), array("i"), array("f")
    for row, draw in enumerate(draws):
        if change := draw.extras.get(name):
            rows += array("i", [row]) * len(change.tokens)
            tokens += change.tokens
            amounts += change.amounts
    return [mx.array(column) for column in (rows, tokens, amounts)] if tokens else []  # type: ignore[arg-type]
