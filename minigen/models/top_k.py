"""The sampler's fast form for the CPU, where sorting 128,000 scores takes 11 ms a row. It picks the same tokens.

Top-k, top-p and min-p keep only the best few tokens, so only the top k are sorted and given noise. That k is
raised for the rare row that needs more.
"""

import math
from collections.abc import Sequence

import mlx.core as mx

from minigen.core import sampler
from minigen.core.sampler import NO_TOKEN, SamplerInput, column, cutoff, gumbel_noise
from minigen.models.cpu import exp

FIRST_WIDTH = 512
GROUP = 16
TOO_FEW = -2


def sample(scores: mx.array, inputs: Sequence[SamplerInput]) -> mx.array:
    """Each kind of row is sampled apart, so that it pays only for what it needs."""
    kinds: dict[tuple[bool, bool], list[int]] = {}
    for index, row in enumerate(inputs):
        kinds.setdefault((row.params.filters, row.params.temperature > 0), []).append(index)
    tokens = mx.zeros(len(inputs), mx.int32)
    for (filters, _), rows in kinds.items():
        own_scores = scores[mx.array(rows)] if len(kinds) > 1 else scores
        choose = _sample_filtered if filters else sampler.sample
        tokens[mx.array(rows)] = choose(own_scores, [inputs[row] for row in rows])
    return tokens


def _sample_filtered(scores: mx.array, inputs: Sequence[SamplerInput]) -> mx.array:
    best = scores.max(axis=1, keepdims=True)
    scores = (scores - best) / column([row.params.temperature for row in inputs])
    width = FIRST_WIDTH
    tokens = mx.where(mx.isfinite(best[:, 0]), _sample_among(scores, inputs, width), NO_TOKEN)
    while rows := [row for row, token in enumerate(tokens.tolist()) if token == TOO_FEW]:  # type: ignore[arg-type]
        width *= GROUP
        tokens[mx.array(rows)] = _sample_among(scores[mx.array(rows)], [inputs[row] for row in rows], width)
    return tokens


def _sample_among(scores: mx.array, inputs: Sequence[SamplerInput], width: int) -> mx.array:
    """A token for each row, or TOO_FEW where the top `width` were too few to tell."""
    settings = [row.params for row in inputs]
    ids, ranked = top_k(scores, width)  # each [rows, width]
    most = column([params.top_k for params in settings])
    unranked = exp(scores).sum(axis=1, keepdims=True) - exp(ranked).sum(axis=1, keepdims=True)
    lowest = cutoff(ranked, settings, mx.where(most == math.inf, unranked, 0))
    noisy = mx.where(ranked >= lowest, ranked + gumbel_noise(inputs, ids), -mx.inf)
    winner = mx.take_along_axis(ids, mx.argmax(noisy, axis=1, keepdims=True), axis=1)
    is_enough = (ranked[:, -1:] < lowest) & ((most <= width) | (most == math.inf))
    return mx.where(is_enough | (width >= scores.shape[1]), winner, TOO_FEW)[:, 0]


def top_k(scores: mx.array, width: int) -> tuple[mx.array, mx.array]:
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
