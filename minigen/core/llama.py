"""The Llama forward pass: from token ids to a score, or logit, for each token that might come next.

The new tokens of all requests are laid end to end, with no padding. Only attention needs to know whose they are, and
that is left to `cache.py`, so the model holds no state. In the shapes, T counts the tokens of the pass.
"""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

Transform = Callable[[mx.array], mx.array]  # such as the product with a matrix of weights


@dataclass
class Layer:
    """The weights of one layer. Matrices that take the same input are stacked, so that one product serves them all."""

    index: int
    attention_norm: mx.array
    qkv: Transform  # queries, keys and values
    output: Transform
    mlp_norm: mx.array
    gate_up: Transform
    down: Transform
    scale: float  # of the attention scores
    window: int | None = None  # how many tokens a query sees, if not all before it
    rotates: bool = True


Attend = Callable[[Layer, mx.array, mx.array, mx.array], mx.array]  # from queries, keys and values to their mix


@dataclass
class Llama:
    embed: Transform
    layers: list[Layer]
    norm: mx.array
    lm_head: Transform
    heads: int
    kv_heads: int  # fewer than `heads` if several heads of queries share their keys and values
    norm_eps: float
    periods: mx.array  # for each pair of a head's dimensions, the positions that turn it one radian; see load.py
    interleaved: bool = False  # whether a pair is two neighbours, rather than one dimension from each half

    def __call__(self, tokens: mx.array, positions: mx.array, attend: Attend, wanted: mx.array) -> mx.array:
        """The logits after the tokens at the `wanted` indices: [wanted, vocabulary]."""
        rotate = self.rotation(positions)
        x = self.embed(tokens)  # [T, hidden]
        for layer in self.layers:
            x = x + self.attention(layer, self.rms_norm(x, layer.attention_norm), rotate, attend)
            x = x + self.mlp(layer, self.rms_norm(x, layer.mlp_norm))
        return self.lm_head(self.rms_norm(x[wanted], self.norm))

    def rms_norm(self, x: mx.array, weight: mx.array) -> mx.array:
        """x / sqrt(mean(x²)) * weight"""
        return mx.fast.rms_norm(x, weight, self.norm_eps)

    def attention(self, layer: Layer, x: mx.array, rotate: Transform, attend: Attend) -> mx.array:
        """Each token gathers from the tokens before it."""
        count = x.shape[0]
        qkv = layer.qkv(x).reshape(count, self.heads + 2 * self.kv_heads, -1)  # [T, all heads, head_dim]
        qk, v = mx.split(qkv, [self.heads + self.kv_heads], axis=1)
        if layer.rotates:
            qk = rotate(qk)
        q, k = mx.split(qk, [self.heads], axis=1)
        mixed = attend(layer, q, k, v)  # [T, heads, head_dim]
        return layer.output(mixed.reshape(count, -1))  # [T, hidden]

    def rotation(self, positions: mx.array) -> Transform:
        """RoPE turns queries and keys by their position, so that their product depends on how far apart they are."""
        dims = 2 * self.periods.size

        def rotate(x: mx.array) -> mx.array:
            sequences = x[:, :, None]  # [T, heads, 1, head_dim]: each token is a sequence, with its own offset
            turned = mx.fast.rope(
                sequences, dims, traditional=self.interleaved, base=None, scale=1, offset=positions, freqs=self.periods
            )
            return turned.squeeze(2)

        return rotate

    def mlp(self, layer: Layer, x: mx.array) -> mx.array:
        """Each token is worked on by itself."""
        gate, up = mx.split(layer.gate_up(x), 2, axis=1)  # each [T, intermediate]
        return layer.down(self.swiglu(gate, up))

    def swiglu(self, gate: mx.array, up: mx.array) -> mx.array:
        return gate * mx.sigmoid(gate) * up
