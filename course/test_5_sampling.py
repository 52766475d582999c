import math

import mlx.core as mx
import pytest

LOGITS, DRAWS, ALL = [0.0, 2.0, -1.0, 1.0], 600, math.inf  # the probabilities are 0.09, 0.64, 0.03 and 0.24


@pytest.mark.parametrize(
    ("logits", "settings", "expected", "hint"),
    [
        (LOGITS, (0, ALL, ALL), [0, 1, 0, 0], "a temperature of 0 takes the best token"),
        (
            LOGITS,
            (1, ALL, ALL),
            [0.09, 0.64, 0.03, 0.24],
            "give categorical scores, not probabilities, and the seed. Return the token's id, not its rank",
        ),
        (LOGITS, (0.5, ALL, ALL), [0.02, 0.86, 0.002, 0.12], "divide the logits by the temperature"),
        (LOGITS, (1, 2, ALL), [0, 0.73, 0, 0.27], "keep exactly top_k tokens"),
        (
            LOGITS,
            (1, ALL, 0.9),
            [0.09, 0.67, 0, 0.24],
            "keep the token that takes the sum past top_p, and no later one",
        ),
        ([0.0, 0.0, -math.inf, -math.inf], (1, ALL, 1), [0.5, 0.5, 0, 0], "a top_p of 1 keeps all that is possible"),
        (LOGITS, (1, ALL, 0.1), [0, 1, 0, 0], "the best token always stays"),
        (LOGITS, (1, 2, 0.7), [0, 1, 0, 0], "top-p acts on the probabilities after top-k, where the best has 0.73"),
        (LOGITS, (0.5, ALL, 0.8), [0, 1, 0, 0], "top-p acts on the probabilities after the temperature"),
        ([0.0, -math.inf, -1.0, 1.0], (1, ALL, ALL), [0.24, 0, 0.09, 0.67], "minus infinity has a probability of 0"),
    ],
)
def test_frequencies(mine, logits, settings, expected, hint):
    drawn = [mine.sample(mx.array(logits), *settings, seed) for seed in range(DRAWS)]
    assert isinstance(drawn[0], mx.array) and drawn[0].shape == (), (
        "Hint: return an array of shape []; do not call .item()"
    )
    tokens = mx.stack(drawn).tolist()
    probabilities = [round(tokens.count(token) / DRAWS, 3) for token in range(4)]
    is_near = all(abs(share - right) < 0.06 and (right or not share) for share, right in zip(probabilities, expected))
    assert is_near, (
        f"with (temperature, top_k, top_p) = {settings} the draws gave {probabilities}, not {expected}. Hint: {hint}"
    )


def test_a_seed_decides_the_draw(mine):
    first, second = ([mine.sample(mx.zeros(50), 1, ALL, ALL, seed).item() for seed in range(8)] for _ in "ab")
    assert first == second, "Hint: the same seed must give the same token: pass key=mx.random.key(seed)"


def test_top_p_stops_once_it_is_reached(mine):
    drawn = {mine.sample(mx.zeros(4), 1, ALL, 0.5, seed).item() for seed in range(60)}
    hint = "two of four equal tokens already make 0.5, so a token stays only if the sum before it is below top_p"
    assert len(drawn) == 2, f"top_p = 0.5 kept {len(drawn)} tokens. Hint: {hint}"
