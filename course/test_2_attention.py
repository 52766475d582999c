import mlx.core as mx
import pytest

CAUSAL = (
    "divide the scores by sqrt(head_dim), and give softmax axis=-1. A query sees the keys up to and including its own. "
    "Give the others a score of minus infinity"
)


@pytest.mark.parametrize(
    ("queries", "keys", "kv_heads", "hint"),
    [
        (6, 6, 4, CAUSAL),
        (1, 6, 4, "query i is at position len(k) - len(q) + i, so a lone query is the last token, and sees every key"),
        (2, 6, 4, "the queries belong to the last tokens: of 2 queries and 6 keys, the first query sees 5 keys"),
        (6, 6, 2, "neighbouring heads share a kv_head, as in 0, 0, 1, 1. mx.repeat does that, and mx.tile does not"),
    ],
    ids=["causal", "one query", "fewer queries than keys", "grouped queries"],
)
def test_attention(mine, same, noise, queries, keys, kv_heads, hint):
    q, (k, v) = noise(queries, 4, 8), noise(2, keys, kv_heads, 8)
    by_head = [each.swapaxes(0, 1)[None] for each in (q, k, v)]
    expected = mx.fast.scaled_dot_product_attention(*by_head, scale=8**-0.5, mask="causal")[0].swapaxes(0, 1)
    same(mine.attention(q, k, v), expected, "attention's [query, head, place]", hint)
