"""The Llama forward pass. Mistral, Qwen2 and Qwen3 differ from it only in a window, biases and two norms.

Rows are packed, not padded: every row's new tokens are laid end to end, the linear layers run once over all of
them, and only attention looks at rows one by one. A prompt chunk, one new token and a draft are all just rows.
The model holds no state. In the shapes, T counts the tokens of all rows and L those of one.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from minigen import device
from minigen.model.cache import KVCache
from minigen.model.config import Config
from minigen.model.rope import Rope
from minigen.model.weights import Checkpoint

LAYERS_PER_SUBMIT = 4


class Row(NamedTuple):
    tokens: Sequence[int]
    start: int  # the position of the first token; the cache holds those before it
    cache: KVCache
    sampled: int  # how many of the last tokens need logits


class Llama:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.config, self.dtype = config, checkpoint.dtype
        self.rope = Rope(config)
        self.embed_tokens = checkpoint.matrix("model.embed_tokens", config.vocab_size, config.hidden_size)
        tied = "lm_head.weight" not in checkpoint.tensors if config.tied_head is None else config.tied_head
        self.lm_head = (
            self.embed_tokens if tied else checkpoint.matrix("lm_head", config.vocab_size, config.hidden_size)
        )
        self.layers = [Layer(config, checkpoint, self.rope, index) for index in range(len(config.windows))]
        self.norm = checkpoint.take("model.norm.weight", config.hidden_size)
        checkpoint.check_all_taken()
        self.weight_bytes = checkpoint.loaded_bytes
        self.kv_bytes_per_token = 2 * len(self.layers) * config.kv_heads * config.head_dim * self.dtype.size

    def __call__(self, rows: Sequence[Row]) -> mx.array:
        """Logits for the sampled positions of all rows, in order: [sampled, vocab_size]."""
        tokens = mx.array([token for row in rows for token in row.tokens], mx.int32)
        positions = mx.array([row.start + index for row in rows for index in range(len(row.tokens))], mx.int32)
        rotations = self.rope.rotations(positions, self.dtype)  # [T, head_dim, head_dim]
        x = self.embed_tokens.rows(tokens, self.dtype)  # [T, hidden]
        for index, layer in enumerate(self.layers):
            if index % LAYERS_PER_SUBMIT == 1:
                device.submit_early(x)
            x = layer(x, rotations, rows)
        ends = itertools.accumulate(len(row.tokens) for row in rows)
        sampled = [index for row, end in zip(rows, ends) for index in range(end - row.sampled, end)]
        if not sampled:
            return mx.zeros((0, self.config.vocab_size))
        return self.lm_head(mx.fast.rms_norm(x[mx.array(sampled)], self.norm, self.config.norm_eps))


class Layer:
    def __init__(self, config: Config, checkpoint: Checkpoint, rope: Rope, index: int) -> None:
        self.config, self.index = config, index
        self.scale = rope.magnitude**2 * config.head_dim**-0.5
        name, hidden, inner = f"model.layers.{index}", config.hidden_size, config.intermediate_size
        q_size, kv_size = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.input_layernorm = checkpoint.take(f"{name}.input_layernorm.weight", hidden)
        self.q_proj = checkpoint.matrix(f"{name}.self_attn.q_proj", q_size, hidden, config.qkv_bias)
        self.k_proj = checkpoint.matrix(f"{name}.self_attn.k_proj", kv_size, hidden, config.qkv_bias)
        self.v_proj = checkpoint.matrix(f"{name}.self_attn.v_proj", kv_size, hidden, config.qkv_bias)
        self.o_proj = checkpoint.matrix(f"{name}.self_attn.o_proj", hidden, q_size, config.output_bias)
        if config.qk_norm:
            self.q_norm = checkpoint.take(f"{name}.self_attn.q_norm.weight", config.head_dim)
            self.k_norm = checkpoint.take(f"{name}.self_attn.k_norm.weight", config.head_dim)
        self.post_attention_layernorm = checkpoint.take(f"{name}.post_attention_layernorm.weight", hidden)
        self.gate_proj = checkpoint.matrix(f"{name}.mlp.gate_proj", inner, hidden, config.mlp_bias)
        self.up_proj = checkpoint.matrix(f"{name}.mlp.up_proj", inner, hidden, config.mlp_bias)
        self.down_proj = checkpoint.matrix(f"{name}.mlp.down_proj", hidden, inner, config.mlp_bias)

    def __call__(self, x: mx.array, rotations: mx.array, rows: Sequence[Row]) -> mx.array:
        eps = self.config.norm_eps
        x = x + self.attention(mx.fast.rms_norm(x, self.input_layernorm, eps), rotations, rows)
        return x + self.mlp(mx.fast.rms_norm(x, self.post_attention_layernorm, eps))

    def mlp(self, x: mx.array) -> mx.array:
        gate = self.gate_proj(x)  # [T, intermediate]
        return self.down_proj(device.silu(gate) * self.up_proj(x))

    def attention(self, x: mx.array, rotations: mx.array, rows: Sequence[Row]) -> mx.array:
        config, count = self.config, x.shape[0]
        q, k, v = (
            project(x).reshape(count, -1, config.head_dim) for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if config.qk_norm:
            q, k = mx.fast.rms_norm(q, self.q_norm, config.norm_eps), mx.fast.rms_norm(k, self.k_norm, config.norm_eps)
        # Several query heads share each head of keys and values.
        q = (q @ rotations).reshape(count, config.kv_heads, -1, config.head_dim)  # [T, kv_heads, sharing, head_dim]
        kv = mx.stack([k @ rotations, v]).swapaxes(1, 2)  # [2, kv_heads, T, head_dim]
        cuts = list(itertools.accumulate(len(row.tokens) for row in rows[:-1]))
        attended = mx.concatenate(list(map(self.attend, rows, mx.split(q, cuts), mx.split(kv, cuts, axis=2))))
        return self.o_proj(attended.reshape(count, -1))  # [T, hidden]

    def attend(self, row: Row, q: mx.array, kv: mx.array) -> mx.array:
        """One row against its own cache. The result has the shape of q."""
        k, v = row.cache.write(self.index, row.start, kv)  # [1, kv_heads, start + L, head_dim]
        mask: mx.array | str = "causal"
        window, end = self.config.windows[self.index], k.shape[2]
        if window and end > window:
            first = max(row.start - window + 1, 0)
            k, v = k[:, :, first:], v[:, :, first:]
            distance = mx.arange(row.start, end)[:, None] - mx.arange(first, end)  # [L, keys]
            mask = (distance >= 0) & (distance < window)
        if len(row.tokens) == 1:  # one token sees every key, so the heads that share keys go through as one matrix
            return mx.fast.scaled_dot_product_attention(q, k, v, scale=self.scale)
        by_head = q.reshape(1, len(row.tokens), -1, self.config.head_dim).swapaxes(1, 2)  # [1, heads, L, head_dim]
        attended = mx.fast.scaled_dot_product_attention(by_head, k, v, scale=self.scale, mask=mask)
        return attended.swapaxes(1, 2).reshape(q.shape)
