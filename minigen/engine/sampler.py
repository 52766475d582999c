"""From logits to tokens, for all rows at once, in float32 on the device.

A sampled token is the best score after adding Gumbel noise. The noise is a function of (seed, position, token), so
an answer does not depend on its neighbours or on drafts. The cost is a few passes over the vocabulary: top-k, top-p
and min-p sort only a shortlist, which is lengthened for the rare row that needs more.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from minigen import device
from minigen.engine.request import Logprob, Request

SHORTLIST = 512
GROUP = 16


class Draw(NamedTuple):
    """One token to choose."""

    request: Request
    seed: int
    position: int
    mask: mx.array | None
    penalized: Sequence[int]  # earlier tokens that count against their own repetition
    banned: Sequence[int] = ()


class Report(NamedTuple):
    """What the model thought at one position, for `logprobs` and `--explain`."""

    logprob: Logprob
    allowed: int
    removed: float  # the probability of the tokens that the mask forbade
    overruled: bool  # whether the likeliest token was among them


class Pick(NamedTuple):
    token: int | None  # None if no token had a finite score
    report: Report | None = None


def sample(logits: mx.array, draws: Sequence[Draw], vocabulary_size: int) -> list[Pick]:
    logits = logits.astype(mx.float32)  # [draws, vocab_size]
    scores = _penalize(logits[:, :vocabulary_size], draws)  # a model may have more logits than there are tokens
    if any(draw.mask is not None for draw in draws):
        everything = mx.ones(vocabulary_size, mx.bool_)
        masks = mx.stack([everything if draw.mask is None else draw.mask for draw in draws])
        scores = mx.where(masks, scores, -mx.inf)
    finite = mx.isfinite(scores.max(axis=1))
    width = SHORTLIST
    tokens = _choose(scores, draws, width)
    reports = {row: _report(logits[row], tokens[row], draw) for row, draw in enumerate(draws) if _wants_report(draw)}
    mx.eval(tokens, finite, reports)  # the step's one wait for the device
    picks = [Pick(token if ok else None) for token, ok in zip(_values(tokens), _values(finite))]
    while unsettled := [row for row, pick in enumerate(picks) if pick.token == -1]:
        width *= GROUP
        tokens = _choose(scores[mx.array(unsettled)], [draws[row] for row in unsettled], width)
        for row, token in zip(unsettled, _values(tokens)):
            picks[row] = Pick(token)
            if row in reports:
                reports[row] = _report(logits[row], mx.array(token), draws[row])
    return [_with_report(pick, reports[row]) if row in reports else pick for row, pick in enumerate(picks)]


def temperature_of(request: Request) -> float:
    if request.temperature is None:
        return 0.0 if (request.top_k, request.top_p, request.min_p) == (None, None, None) else 1.0
    return request.temperature if request.temperature > 1e-6 else 0.0


def _penalize(scores: mx.array, draws: Sequence[Draw]) -> mx.array:
    """Penalties and biases touch few tokens, so those are gathered, changed and scattered back."""
    changes = []
    for row, draw in enumerate(draws):
        request, counts = draw.request, Counter(draw.penalized)
        bias = {**(request.logit_bias or {}), **dict.fromkeys(draw.banned, -math.inf)}
        for token in counts.keys() | bias.keys():
            penalty = (request.presence_penalty or 0) + (request.frequency_penalty or 0) * counts[token]
            factor, penalty = (request.repetition_penalty or 1, penalty) if counts[token] else (1, 0)
            changes.append((row, token, float(factor), float(bias.get(token, 0) - penalty)))
    if changes:
        rows, tokens, factors, shifts = (mx.array(column) for column in zip(*changes))
        old = scores[rows, tokens]
        scores[rows, tokens] = mx.where(old > 0, old / factors, old * factors) + shifts
    return scores


def _choose(scores: mx.array, draws: Sequence[Draw], width: int) -> mx.array:
    """A token for each row, or -1 where a shortlist of `width` was too short to tell."""
    tokens = mx.argmax(scores, axis=1).astype(mx.int32)
    groups: dict[bool, list[int]] = {}
    for row, draw in enumerate(draws):
        request = draw.request
        if temperature_of(request):
            groups.setdefault(bool(request.top_k or request.min_p or request.top_p not in (None, 1)), []).append(row)
    for filtered, rows in groups.items():
        group = [draws[row] for row in rows]
        scaled = scores[mx.array(rows)] if len(rows) < len(draws) else scores
        scaled = (scaled - scaled.max(axis=1, keepdims=True)) / _column([temperature_of(d.request) for d in group])
        if filtered:
            tokens[mx.array(rows)] = _choose_filtered(scaled, group, width)
        else:
            ids = mx.broadcast_to(mx.arange(scaled.shape[1]), scaled.shape)
            tokens[mx.array(rows)] = mx.argmax(scaled + _noise(group, ids), axis=1).astype(mx.int32)
    return tokens


def _choose_filtered(scores: mx.array, draws: Sequence[Draw], width: int) -> mx.array:
    """Top-k, then top-p of what is left, then min-p. Each row's best score is 0."""
    size = scores.shape[1]
    top_k = _column([min(draw.request.top_k or size, size) for draw in draws])
    top_p = _column([1 if draw.request.top_p is None else draw.request.top_p for draw in draws])
    min_p = _column([draw.request.min_p or 0 for draw in draws])
    ids, best = _shortlist(scores, width)  # [rows, width], best first
    in_top_k = mx.arange(best.shape[1]) < top_k
    weights = device.exp(best) * in_top_k
    total = mx.where(top_k < size, weights.sum(axis=1, keepdims=True), device.exp(scores).sum(axis=1, keepdims=True))
    kept = (weights > 0) & (mx.cumsum(weights, axis=1, inclusive=False) <= top_p * total) & (weights >= min_p)
    cutoff = mx.where(kept, best, 0).min(axis=1, keepdims=True)  # a score, so that equal tokens fare alike
    winner = mx.argmax(mx.where(best >= cutoff, best + _noise(draws, ids), -mx.inf), axis=1, keepdims=True)
    settled = ((best[:, -1:] < cutoff) & ((top_k <= width) | (top_k == size))) | (width >= size)
    return mx.where(settled, mx.take_along_axis(ids, winner, axis=1), -1)[:, 0]


def _shortlist(scores: mx.array, width: int) -> tuple[mx.array, mx.array]:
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


def _noise(draws: Sequence[Draw], ids: mx.array) -> mx.array:
    """Gumbel noise for these tokens. Each number has a random key of its own, so a shortlist pays only for itself."""
    digests = [hashlib.blake2s(f"{draw.seed} {draw.position}".encode(), digest_size=8).digest() for draw in draws]
    words = mx.array([[int.from_bytes(digest[:4]), int.from_bytes(digest[4:])] for digest in digests], mx.uint32)
    keys = mx.stack([mx.broadcast_to(words[:, :1], ids.shape), words[:, 1:] ^ ids.astype(mx.uint32)], axis=2)
    uniform = mx.vmap(lambda key: mx.random.uniform(key=key))(keys.reshape(-1, 2)).reshape(ids.shape)
    return -mx.log(-mx.log(mx.maximum(uniform, 1e-12)))


def _column(values: list[float]) -> mx.array:
    return mx.array(values, mx.float32)[:, None]


def _values(array: mx.array) -> Any:
    return array.tolist()


def _wants_report(draw: Draw) -> bool:
    return draw.request.logprobs is not None


def _report(logits: mx.array, token: mx.array, draw: Draw) -> list[mx.array]:
    logprobs = logits - mx.logsumexp(logits)
    count = draw.request.logprobs or 0
    ids, best = (array[0] for array in _shortlist(logprobs[None], max(count, 1)))
    mask = mx.ones(logits.size, mx.bool_) if draw.mask is None else draw.mask
    allowed = (device.exp(logprobs[: mask.size]) * mask).sum()
    overruled = ~(mask & (mx.arange(mask.size) == ids[0])).any()
    return [logprobs[mx.maximum(token, 0)], ids[:count], best[:count], mask.sum(), 1 - allowed, overruled]


def _with_report(pick: Pick, arrays: list[mx.array]) -> Pick:
    logprob, ids, best, *effects = map(_values, arrays)
    return pick._replace(report=Report(Logprob(pick.token or 0, logprob, tuple(zip(ids, best))), *effects))
