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


class Penalties(Policy):
    """Its note is how many tokens count so far. Like the job's text, `counted` is written over after a rewind."""

    first_note = 0

    def __init__(self, strengths: Strengths) -> None:
        self.strengths = strengths
        self.counted = array("i")

    def note(self, job: Job, before: Point, point: Point) -> int:
        count, cursor = before.notes[Penalties], place_of(point).cursor
        if cursor:  # penalising a quote or a comma would close lists early, and penalising a key would drop it
            content = _BARE_VALUE if cursor.string_start is None else _WORDS_IN_STRING
            if cursor.in_key or not content.fullmatch(job.text, before.size):
                return count
        elif place_of(point).stage == "call":
            return count
        self.counted[count:] = array("i", [point.token])
        return count + 1

    def shape(self, job: Job, point: Point, draw: Draw) -> Draw:
        count, place = point.notes[Penalties], place_of(point)
        if not count or place.stage == "call" or (place.cursor and place.cursor.in_key):
            return draw
        return draw._replace(extras={**draw.extras, "penalties": (self.counted[:count], self.strengths)})


class Bias(Policy):
    def __init__(self, amounts: Mapping[int, float]) -> None:
        self.bias = array("i", amounts), array("f", amounts.values())

    def shape(self, job: Job, point: Point, draw: Draw) -> Draw:
        return draw._replace(extras={**draw.extras, "bias": self.bias})


def adjust(scores: mx.array, draws: Sequence[Draw]) -> mx.array:
    """Few tokens are touched, so those of all rows are gathered, changed and scattered back together."""
    if found := _gather(draws, "penalties"):
        rows, tokens = found
        by_row = [draw.extras["penalties"][1] if "penalties" in draw.extras else (1.0, 0.0, 0.0) for draw in draws]
        factor, presence, frequency = mx.array(list(map(list, by_row)), mx.float32)[rows].T
        counts = mx.zeros(scores.shape).at[rows, tokens].add(1)[rows, tokens]
        old = scores[rows, tokens]
        # A token that came twice is written twice, with the same value.
        scores[rows, tokens] = mx.where(old > 0, old / factor, old * factor) - (presence + frequency * counts)
    if found := _gather(draws, "bias"):
        amounts = sum((draw.extras["bias"][1] for draw in draws if "bias" in draw.extras), array("f"))
        scores = scores.at[found].add(mx.array(amounts))  # type: ignore[arg-type]
    return scores


def _gather(draws: Sequence[Draw], name: str) -> tuple[mx.array, mx.array] | None:
    """The row and the id of each token that one kind of change touches."""
    rows, tokens = array("i"), array("i")
    for row, draw in enumerate(draws):
        if name in draw.extras:
            tokens += draw.extras[name][0]
            rows += array("i", [row]) * len(draw.extras[name][0])
    return (mx.array(rows), mx.array(tokens)) if tokens else None  # type: ignore[arg-type]
