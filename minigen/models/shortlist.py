"""The sampler's fast twin for the CPU, where sorting 128,000 scores takes 11 ms a row. It picks the same tokens.

Top-k, top-p and min-p keep only the best few tokens, so only a shortlist is sorted and given noise. The list is
lengthened for the rare row that needs more.
"""

import math
from collections.abc import Sequence

import mlx.core as mx

from minigen.core import sampler
from minigen.core.sampler import NO_TOKEN, Draw, column, cutoff, gumbel_noise
from minigen.models.cpu import exp

SHORTLIST = 512
GROUP = 16
UNSETTLED = -2


def sample(scores: mx.array, draws: Sequence[Draw]) -> mx.array:
    """Each kind of row is sampled apart, so that it pays only for what it needs."""
    kinds: dict[tuple[bool, bool], list[int]] = {}
    for row, draw in enumerate(draws):
        kinds.setdefault((draw.sampling.filters, draw.sampling.temperature > 0), []).append(row)
    tokens = mx.zeros(len(draws), mx.int32)
    for (filters, _), rows in kinds.items():
        own_scores = scores[mx.array(rows)] if len(kinds) > 1 else scores
        choose = _sample_filtered if filters else sampler.sample
        tokens[mx.array(rows)] = choose(own_scores, [draws[row] for row in rows])
    return tokens


def _sample_filtered(scores: mx.array, draws: Sequence[Draw]) -> mx.array:
    best = scores.max(axis=1, keepdims=True)
    scores = (scores - best) / column([draw.sampling.temperature for draw in draws])
    width = SHORTLIST
    tokens = mx.where(mx.isfinite(best[:, 0]), _sample_among(scores, draws, width), NO_TOKEN)
    while rows := [row for row, token in enumerate(tokens.tolist()) if token == UNSETTLED]:  # type: ignore[arg-type]
        width *= GROUP
        tokens[mx.array(rows)] = _sample_among(scores[mx.array(rows)], [draws[row] for row in rows], width)
    return tokens


def _sample_among(scores: mx.array, draws: Sequence[Draw], width: int) -> mx.array:
    """A token for each row, or UNSETTLED where a shortlist of `width` was too short to tell."""
    settings = [draw.sampling for draw in draws]
    ids, ranked = shortlist(scores, width)  # each [rows, width]
    top_k = column([sampling.top_k for sampling in settings])
    unranked = exp(scores).sum(axis=1, keepdims=True) - exp(ranked).sum(axis=1, keepdims=True)
    lowest = cutoff(ranked, settings, mx.where(top_k == math.inf, unranked, 0))
    noisy = mx.where(ranked >= lowest, ranked + gumbel_noise(draws, ids), -mx.inf)
    winner = mx.take_along_axis(ids, mx.argmax(noisy, axis=1, keepdims=True), axis=1)
    settled = (ranked[:, -1:] < lowest) & ((top_k <= width) | (top_k == math.inf))
    return mx.where(settled | (width >= scores.shape[1]), winner, UNSETTLED)[:, 0]


def shortlist(scores: mx.array, width: int) -> tuple[mx.array, mx.array]:
    """The ids and scores of each row's `width` best tokens, in order."""
    rows, size = scores.shape
    ids = mx.broadcast_to(mx.arange(size), scores.shape)
    if width * GROUP < size:
        # The best tokens lie in the groups with the best maxima, and finding those takes a far smaller partition.
        groups = mx.pad(scores, [(0, 0), (0, -size % GROUP)], constant_values=-mx.inf).reshape(rows, GROUP, -1)
        chosen = _best(groups.max(axis=1), width)[:, None]  # [rows, 1, width]
        ids = (chosen + mx.arange(GROUP)[:, None] * groups.shape[2]).reshape(rows, -1)
        scores = mx.take_along_axis(groups, chosen, axis=2).reshape(rows, -1)
    kept = _best(scores, min(width, size))
    order = mx.take_along_axis(kept, mx.argsort(-mx.take_along_axis(scores, kept, axis=1), axis=1), axis=1)
    return mx.take_along_axis(ids, order, axis=1), mx.take_along_axis(scores, order, axis=1)


def _best(scores: mx.array, count: int) -> mx.array:
    return mx.argpartition(-scores, count - 1, axis=1)[:, :count].astype(mx.int32)
