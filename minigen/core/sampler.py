"""From logits to tokens: one set of operations for all rows, in float32 on the device.

Adding Gumbel noise to each score and taking the best is the same as drawing from the softmax. The noise is a function
of (seed, position, token), so an answer does not depend on its neighbours, or on how often a position is drawn.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

NO_TOKEN = -1  # chosen where no token has a finite score


class SamplingParams(NamedTuple):
    """The defaults filter nothing, and a temperature of 0 takes the best token."""

    temperature: float = 0
    top_k: float = math.inf  # keep this many of the best tokens,
    top_p: float = math.inf  # then the fewest that make up this share of their probability,
    min_p: float = 0  # then those that are at least this likely, compared with the best
    seed: int = 0

    @property
    def filters(self) -> bool:
        return self.temperature > 0 and (self.top_k < math.inf or self.top_p < 1 or self.min_p > 0)


class SamplerInput(NamedTuple):
    """One row of logits to choose a token from."""

    params: SamplingParams
    position: int
    mask: bytes | None = None  # for each token, 1 if it is allowed
    cause: str = ""  # why the mask is not the guide's own


def apply_masks(scores: mx.array, inputs: Sequence[SamplerInput]) -> mx.array:
    """A forbidden token scores minus infinity, so nothing that follows can choose it."""
    if all(row.mask is None for row in inputs):
        return scores
    size = scores.shape[1]
    everything = b"\1" * size
    masks = [row.mask or everything for row in inputs]
    distinct = list(dict.fromkeys(masks))  # rows often share a mask, which is then sent to the device once
    table = mx.array(memoryview(b"".join(distinct)).cast("?")).reshape(-1, size)  # type: ignore[arg-type]
    allowed = table[mx.array([distinct.index(mask) for mask in masks])]  # [rows, vocabulary]
    return mx.where(allowed, scores, -mx.inf)


def sample(scores: mx.array, inputs: Sequence[SamplerInput]) -> mx.array:
    """A token for each row of `scores`, which is [rows, vocabulary]."""
    best = scores.max(axis=1, keepdims=True)
    settings = [row.params for row in inputs]
    if any(params.temperature for params in settings):
        scores = (scores - best) / column([params.temperature or 1 for params in settings])
        if any(params.filters for params in settings):
            ranked = mx.sort(scores, axis=1)[:, ::-1]
            scores = mx.where(scores >= cutoff(ranked, settings), scores, -mx.inf)
        is_random = column([params.temperature > 0 for params in settings])
        ids = mx.broadcast_to(mx.arange(scores.shape[1]), scores.shape)
        scores = scores + is_random * gumbel_noise(inputs, ids)
    tokens = mx.argmax(scores, axis=1).astype(mx.int32)
    return mx.where(mx.abs(best.squeeze(1)) < mx.inf, tokens, NO_TOKEN)


def cutoff(ranked: mx.array, settings: Sequence[SamplingParams], unranked: mx.array | float = 0) -> mx.array:
    """The lowest score that each row's filters keep. It is a score and not a rank, so that equal tokens fare alike.

    `ranked` holds each row's scores from the best, 0, down. A layer above may rank only the best tokens, and then
    gives the summed odds of the others as `unranked`.
    """
    top_k = column([params.top_k for params in settings])
    top_p = column([params.top_p for params in settings])
    min_p = column([params.min_p for params in settings])
    odds = mx.exp(ranked) * (mx.arange(ranked.shape[1]) < top_k)  # each token's probability, over that of the best
    total = odds.sum(axis=1, keepdims=True) + unranked
    better = mx.cumsum(odds, axis=1, inclusive=False)  # the summed odds of the tokens before each
    kept = (odds > 0) & (better < top_p * total) & (odds >= min_p)
    return mx.where(kept, ranked, 0).min(axis=1, keepdims=True)


def gumbel_noise(inputs: Sequence[SamplerInput], ids: mx.array) -> mx.array:
    """Noise for these tokens of each row. Each number comes from a seed of its own, so any can be made alone.

    MLX calls such a seed a key, and wants two 32-bit words. They are a hash of the request's seed and the position,
    with the token's id mixed into the lower word. `vmap` is `map` over an array's rows, run all at once.
    """
    names = [f"{row.params.seed} {row.position}" for row in inputs]
    digests = [hashlib.blake2s(name.encode(), digest_size=8).digest() for name in names]
    words = mx.array([[int.from_bytes(digest[:4]), int.from_bytes(digest[4:])] for digest in digests], mx.uint32)
    upper = mx.broadcast_to(words[:, :1], ids.shape)
    lower = words[:, 1:] ^ ids.astype(mx.uint32)
    keys = mx.stack([upper, lower], axis=2).reshape(-1, 2)
    uniform = mx.vmap(lambda key: mx.random.uniform(key=key))(keys).reshape(ids.shape)
    return -mx.log(-mx.log(mx.maximum(uniform, 1e-12)))


def column(values: Sequence[float]) -> mx.array:
    return mx.array([float(value) for value in values])[:, None]
