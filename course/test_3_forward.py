import mlx.core as mx
import pytest

TOKENS = [0, 74, 103, 110, 110, 113, 281, 35]


def test_rms_norm(mine, same, noise):
    x, weight = noise(3, 8), noise(8)
    expected = mx.fast.rms_norm(x, weight, 0.1)
    hint = "take the mean of the squares of each row, with keepdims=True, and add eps before the root"
    same(mine.rms_norm(x, weight, 0.1), expected, "rms_norm", hint)


def test_rope(mine, same, noise):
    x = noise(5, 2, 8)
    expected = mx.fast.rope(x.swapaxes(0, 1), 8, traditional=False, base=500, scale=1, offset=3).swapaxes(0, 1)
    hint = "a pair is places i and i + half, not two neighbours. (a, b) becomes (a cos - b sin, a sin + b cos)"
    hint += ". Take the angles from `positions`, which need not start at 0"
    same(mine.rope(x, mx.arange(3, 8), 500), expected, "rope's [token, head, place]", hint)


def test_mlp(mine, same):
    x, gate, up, down = map(mx.array, [[[1.0, 2.0]], [[3.0, 0.0]], [[0.0, 2.0]], [[1.0], [-1.0]]])
    hint = "here the gate is 3 and up is 4, so the middle is 3 * sigmoid(3) * 4"
    same(mine.mlp(x, gate, up, down), mx.array([[11.431, -11.431]]), "mlp", hint)


@pytest.mark.parametrize("number", [0, 1])
def test_layer(mine, model, engine, same, number):
    states, called = engine.hidden_states(TOKENS), []

    def attend(number, q, k, v):
        called.append(number)
        return mine.attention(q, k, v)

    yours = mine.layer(model, number, states[number], mx.arange(len(TOKENS)), attend)
    assert called == [number], "Hint: call `attend` once, with the layer's number"
    hint = "rotate q and k but not v, norm before each half, and add each half's result to x as it was before the norm"
    hint += ". Apply every matrix as x @ weight.T, even a square one"
    same(yours, states[number + 1], f"the output [token, place] of layer {number}", hint)


def test_forward(mine, model, engine, same):
    yours = mine.forward(model, mx.array(TOKENS), mx.arange(len(TOKENS)), mine.attend_without_cache)
    same(yours, engine.logits(TOKENS), "the logits [token, id]", 'after the layers come "norm" and then "lm_head"')
