"""The CPU's tricks. Each gives the same result as the core's plain form, and was measured with OpenBLAS on two cores.

MLX's CPU back end is fast only in what it hands to BLAS, so most of them turn something else into a matrix product.
"""

import itertools
import math
import os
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

UNPACK_ROWS = 8
BLAS_TILE = 16
BLOCK_OUTPUTS, SHARED_WEIGHTS = 64, 800_000  # a larger matrix is shared between two streams
QUERY_BLOCK = 64
LOWEST_SCORE = -60  # below the best. Its share is lost in rounding, and `power` is slow where it underflows.
MAX_REARRANGED_OUTPUTS = 30_000  # rearranging takes a second copy, too much for a vocabulary's matrix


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
    weight = matrix.arrays[0]
    if _uses_blocks() and weight.dtype == mx.float32 and weight.shape[0] % BLOCK_OUTPUTS == 0:
        return lambda x: _blocked_product(x, weight) if 0 < x.shape[0] <= BLAS_TILE else matrix(x)
    if blas.kernels() != "avx2":
        return matrix
    # OpenBLAS's AVX2 kernels are faster on the transposed layout. Its AVX-512 ones are not.
    transposed = weight.T
    if transposed.shape[1] <= MAX_REARRANGED_OUTPUTS:
        transposed = mx.contiguous(transposed)
    mx.eval(transposed)
    return lambda x: _tiled_product(x, transposed)


def _uses_blocks() -> bool:
    """Blocks keep two cores busy at most, while OpenBLAS spreads a whole matrix over all."""
    return device.on_cpu() and blas.kernels() == "avx512" and len(os.sched_getaffinity(0)) <= 2


def _blocked_product(x: mx.array, weight: mx.array) -> mx.array:
    """With AVX-512, OpenBLAS has kernels for small matrices that spare it a copy of the weights, on one thread."""
    blocks = weight.reshape(-1, BLOCK_OUTPUTS, weight.shape[1]).swapaxes(1, 2)  # [blocks, inputs, outputs]
    if weight.size < SHARED_WEIGHTS:
        products = x @ blocks
    else:
        half, second = len(blocks) // 2, _second_stream(str(mx.default_stream(mx.cpu)))
        products = mx.concatenate([mx.matmul(x, blocks[:half], stream=second), x @ blocks[half:]])
    return products.swapaxes(0, 1).reshape(x.shape[0], -1)


@cache
def _second_stream(first: str) -> mx.Stream:
    """One for each engine's stream, so it has one user at a time, and is handed on with that."""
    return mx.new_thread_unsafe_stream(mx.cpu)


def _quantized_product(x: mx.array, matrix: Matrix) -> mx.array:
    """From 8 rows on, unpacking the matrix for BLAS beats `quantized_matmul`."""
    if x.shape[0] < UNPACK_ROWS:
        return matrix(x)
    return x @ mx.dequantize(*matrix.arrays, **matrix.packing or {}).astype(x.dtype).T


def _tiled_product(x: mx.array, transposed: mx.array) -> mx.array:
    """The AVX2 kernels take longer over more than a quarter of a tile of rows than over a whole one."""
    rows = x.shape[0]
    if BLAS_TILE // 4 < rows < BLAS_TILE:
        return (mx.pad(x, [(0, BLAS_TILE - rows), (0, 0)]) @ transposed)[:rows]
    return x @ transposed


def experts(gate_up: Matrix, down: Matrix) -> Experts:
    """One product for each expert. The CPU's gathered product makes one for each row, and only in float32."""
    mlps = [mlp(tuned(first), swiglu, tuned(second)) for first, second in zip(gate_up.unstacked(), down.unstacked())]

    def run(x: mx.array, ids: mx.array) -> mx.array:
        counts = {expert: len(list(rows)) for expert, rows in itertools.groupby(cast(list[int], ids.tolist()))}
        parts = mx.split(x, list(itertools.accumulate(counts.values())))
        return mx.concatenate([mlps[expert](part) for expert, part in zip(counts, parts)])

    return partial(by_expert, run)


def draft_cost(rows: int, added: int) -> float:
    return _pass_time(rows + added) / _pass_time(rows)


def _pass_time(rows: int) -> float:
    """Reading the weights costs 7. A lone row is free, and from the fifth row on a tile costs nearly the same."""
    return 7 if rows == 1 else 7 + min(rows, 5) + rows / 8 + max(rows - BLAS_TILE, 0) / 2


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
