"""The CPU's tricks. Each gives the same result as the core's plain form, and was measured on two cores.

MLX's CPU back end is fast only in what it hands to BLAS, so most of them turn something else into a matrix product.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cache, partial
from typing import cast

import mlx.core as mx

from minigen import blas
from minigen.core.cache import Cache, KVCache, Row, attend_each, first_visible, visible
from minigen.core.llama import Attend, Layer, Rope, Transform, mlp
from minigen.models import device
from minigen.models.experts import Experts, by_expert
from minigen.models.weights import Matrix

UNPACK_ROWS = 4  # a pass of SmolLM2-135M in 4 bits takes 140 ms for each row, or 470 ms in all if it is unpacked
MAX_BLOCKED_ROWS = 16
BLOCK_OUTPUTS, SHARED_WEIGHTS = 64, 800_000  # a larger matrix is shared between two streams
QUERY_BLOCK = 64
LOWEST_SCORE = -60  # below the best. Its share is lost in rounding, and `power` is slow where it underflows.


def rope(freqs: mx.array, interleaved: bool) -> Rope:
    """RoPE as a product, with angles that all layers share. The fused one takes 19 times as long for a token."""
    dims = mx.arange(2 * freqs.size)
    pair_of = dims // 2 if interleaved else dims % freqs.size
    quarter_turn = mx.sign(dims - dims[:, None]) * (pair_of[:, None] == pair_of)  # takes (a, b) to (-b, a)
    quarter_turn, speeds = quarter_turn.astype(mx.float32), mx.reciprocal(freqs)[pair_of]
    mx.eval(quarter_turn, speeds)

    def rotation(positions: mx.array) -> Transform:
        angles = positions[:, None, None] * speeds  # [T, 1, head_dim]
        cos, sin = mx.cos(angles), mx.sin(angles)
        return lambda x: (x * cos + (x @ quarter_turn) * sin).astype(x.dtype)

    return rotation


def swiglu(gate_up: mx.array) -> mx.array:
    gate, up = mx.split(gate_up, 2, axis=-1)
    return gate / (1 + exp(-gate)) * up


def exp(x: mx.array) -> mx.array:
    """`power` takes less than half the time of `exp`, and a third of that of `sigmoid`."""
    return mx.power(math.e, x) if x.dtype == mx.float32 else mx.exp(x)


def tuned(matrix: Matrix) -> Transform:
    if matrix.packing:
        return lambda x: _quantized_product(x, matrix)
    weight, library = matrix.arrays[0], blas.preload()
    if not (library.wants_blocks and device.on_cpu()) or weight.dtype != mx.float32 or len(weight) % BLOCK_OUTPUTS:
        return matrix

    def product(x: mx.array) -> mx.array:
        if len(x) > MAX_BLOCKED_ROWS and library.wants_halves:
            return _blocked_product(x, weight, len(weight) // 2, is_shared=True)
        if 0 < len(x) <= MAX_BLOCKED_ROWS:
            return _blocked_product(x, weight, BLOCK_OUTPUTS, is_shared=weight.size >= SHARED_WEIGHTS)
        return matrix(x)

    return product


def _blocked_product(x: mx.array, weight: mx.array, outputs: int, is_shared: bool) -> mx.array:
    """A small block gets kernels that make no copy of the weights, on one thread. Two streams may share the blocks."""
    blocks = weight.reshape(-1, outputs, weight.shape[1]).swapaxes(1, 2)  # [blocks, inputs, outputs]
    if is_shared:
        half, second = len(blocks) // 2, _second_stream(str(mx.default_stream(mx.cpu)))
        products = mx.concatenate([mx.matmul(x, blocks[:half], stream=second), x @ blocks[half:]])
    else:
        products = x @ blocks
    return products.swapaxes(0, 1).reshape(x.shape[0], -1)


@cache
def _second_stream(first: str) -> mx.Stream:
    """One for each engine's stream, so it has one user at a time, and is handed on with that."""
    return mx.new_thread_unsafe_stream(mx.cpu)


def _quantized_product(x: mx.array, matrix: Matrix) -> mx.array:
    """From a few rows on, unpacking the matrix for BLAS beats `quantized_matmul`."""
    if x.shape[0] < UNPACK_ROWS:
        return matrix(x)
    return x @ mx.dequantize(*matrix.arrays, **matrix.packing or {}).astype(x.dtype).T


def experts(gate_up: Matrix, down: Matrix) -> Experts:
    """One product for each expert. The CPU's gathered product makes one for each row, and only in float32."""
    mlps = [mlp(tuned(first), swiglu, tuned(second)) for first, second in zip(gate_up.unstacked(), down.unstacked())]

    def run(x: mx.array, ids: mx.array) -> mx.array:
        counts = {expert: len(list(rows)) for expert, rows in itertools.groupby(cast(list[int], ids.tolist()))}
        parts = mx.split(x, list(itertools.accumulate(counts.values())))
        return mx.concatenate([mlps[expert](part) for expert, part in zip(counts, parts)])

    return partial(by_expert, run)


def draft_cost(rows: int, added: int, is_quantized: bool) -> float:
    time = _quantized_pass_time if is_quantized else _pass_time
    return time(rows + added) / time(rows)


def _pass_time(rows: int) -> float:
    """Reading the weights costs as much as ten rows. Without BLIS or AVX-512, the second row costs three."""
    return 11 if rows == 1 else 12 + rows


def _quantized_pass_time(rows: int) -> float:
    """A packed row costs a whole pass, so a short draft never pays. Once the weights are unpacked, rows are cheap."""
    return rows if rows < UNPACK_ROWS else 3.4 + rows / 30


class FoldedCache(KVCache):
    """The heads that share keys go through as the rows of one product."""

    def attend(self, layer: Layer, start: int, q: mx.array, new: mx.array) -> mx.array:
        k, v = self.write(layer, start, new, first_visible(start, layer.window))
        if q.shape[0] == 1:  # it sees every key
            folded = q.reshape(1, k.shape[1], -1, q.shape[2])  # [1, kv_heads, heads that share them, head_dim]
            return mx.fast.scaled_dot_product_attention(folded, k, v, scale=layer.scale).reshape(q.shape)
        mixed = []
        for first in range(0, len(q), QUERY_BLOCK):  # each block skips the keys after its last query
            keys = k.shape[2] - max(len(q) - first - QUERY_BLOCK, 0)
            mixed.append(_attention(layer, q[first : first + QUERY_BLOCK], k[0, :, :keys], v[0, :, :keys]))
        return mx.concatenate(mixed)


def _attention(layer: Layer, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """Four fifths of the fused attention's time go to its softmax, which `exp` makes in half that."""
    (count, heads, head_dim), (kv_heads, keys, _) = q.shape, k.shape
    folded = (q * layer.scale).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    scores = (folded @ k.swapaxes(1, 2)).reshape(heads, count, keys).astype(mx.float32)
    masked = keys if layer.window else count  # without a window, all queries see the keys before the first of them
    scores[..., -masked:] += mx.where(visible(mx.arange(masked - count, masked), masked, layer.window), 0, -mx.inf)
    odds = exp(mx.maximum(scores - scores.max(axis=2, keepdims=True), LOWEST_SCORE)).reshape(kv_heads, -1, keys)
    mixed = odds @ v / (odds @ mx.ones((keys, 1)))  # a product is faster than a sum
    return mixed.astype(q.dtype).reshape(heads, count, head_dim).swapaxes(0, 1)


class RowCaches:
    """A cache of its own for each row. The CPU reads masked keys too, so one long row slowed a bucket 4.7 times."""

    def reserved(self, limit: int) -> int:
        return limit

    def open(self, expected: int, limit: int) -> Cache:
        return FoldedCache(expected, limit)

    def attention(self, rows: Sequence[Row]) -> Attend:
        return attend_each(rows)

    def close(self, cache: Cache) -> None: ...
