"""What the model thought at each position, for `logprobs` and `--explain`. One graph serves all rows of a step."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from minigen.core.job import Job, Point, Policy
from minigen.core.sampler import Draw, apply_masks
from minigen.models.shortlist import shortlist

ALTERNATIVES = 3

Ranking = tuple[tuple[int, float], ...]  # (token, logprob), best first


class Report(NamedTuple):
    logprob: float  # of the chosen token
    top: Ranking
    allowed: int  # how many tokens the mask let through
    removed: float  # the probability of the others
    alternatives: Ranking  # the likeliest that it let through
    cause: str  # the policy that set the mask, if one did
    follows_guess: bool  # whether the token before this position was drafted


class Table:
    """The reports of one step, which stay on the device until one is asked for."""

    def __init__(self, logits: mx.array, size: int, tokens: mx.array, draws: Sequence[Draw]) -> None:
        logprobs = logits - mx.logsumexp(logits, axis=1, keepdims=True)
        allowed = apply_masks(logprobs[:, :size], draws)
        self.columns = [
            mx.take_along_axis(logprobs, mx.maximum(tokens, 0)[:, None], axis=1)[:, 0],
            *shortlist(logprobs, max(1, *(draw.extras["reports"].count for draw in draws))),
            1 - mx.exp(mx.logsumexp(allowed, axis=1)),
            *shortlist(allowed, ALTERNATIVES),
        ]

    @functools.cached_property
    def rows(self) -> list[tuple[Any, ...]]:
        rows = list(zip(*(column.tolist() for column in self.columns)))
        self.columns = []  # Metal limits the number of buffers, and a long answer keeps a table for each step
        return rows


class Reports(Policy):
    def __init__(self, count: int) -> None:
        self.count = count  # of the likeliest tokens
        self._drawn: dict[int, tuple[Table, int, int, str, bool]] = {}  # a position's last draw is the one that counts

    def shape(self, job: Job, point: Point, draw: Draw) -> Draw:
        return draw._replace(extras={**draw.extras, "reports": self, "follows_guess": point is not job.last})

    def record(self, table: Table, row: int, draw: Draw, size: int) -> None:
        allowed = draw.mask.count(1) if draw.mask else size
        self._drawn[draw.position] = table, row, allowed, draw.extras.get("cause", ""), draw.extras["follows_guess"]

    def at(self, position: int) -> Report | None:
        """The report on the token after this many."""
        if position not in self._drawn:
            return None
        table, row, allowed, cause, follows_guess = self._drawn[position]
        logprob, ids, best, removed, allowed_ids, allowed_best = table.rows[row]
        alternatives = tuple(zip(allowed_ids, allowed_best))[:allowed]
        return Report(logprob, tuple(zip(ids, best)), allowed, removed, alternatives, cause, follows_guess)


def with_reports(logits: mx.array, size: int, tokens: mx.array, draws: Sequence[Draw]) -> mx.array:
    """The same tokens, tied to their reports, so that both go to the device together."""
    rows = [row for row, draw in enumerate(draws) if "reports" in draw.extras]
    if not rows:
        return tokens
    reported = [draws[row] for row in rows]
    table = Table(logits[mx.array(rows)], size, tokens[mx.array(rows)], reported)
    for row, draw in enumerate(reported):
        draw.extras["reports"].record(table, row, draw, size)
    return mx.depends(tokens, table.columns)
