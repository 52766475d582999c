"""The model against a plain forward pass, written from the papers with no fused operation and no cache."""

import json
import math

import mlx.core as mx
import pytest
import tiny

import minigen
from minigen import blas
from minigen.models import cpu
from tests.models.shapes import PROMPT, SHAPES, TOLERANCE


def speeds(config, head_dim):
    """Radians a position for each pair, and the factor on queries and keys."""
    plain = [config["rope_theta"] ** (-index / head_dim) for index in range(0, head_dim, 2)]
    scaling = config.get("rope_scaling") or {"type": "linear", "factor": 1}
    kind, factor = scaling.get("type", "llama3"), scaling["factor"]
    trained = scaling.get("original_max_position_embeddings")
    if kind == "linear":
        return [speed / factor for speed in plain], 1
    if kind == "llama3":
        kept = [min(max((trained * speed / (2 * math.pi) - 1) / (4 - 1), 0), 1) for speed in plain]
        return [speed * share + speed / factor * (1 - share) for speed, share in zip(plain, kept)], 1

    def pair_that_turns(times):
        return head_dim * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(config["rope_theta"]))

    low, high = max(math.floor(pair_that_turns(scaling.get("beta_fast", 32))), 0), math.ceil(pair_that_turns(1))
    slowed = [min(max((pair - low) / (high - low), 0), 1) for pair in range(len(plain))]
    above, below = (1 + 0.1 * math.log(factor) * scaling.get(*key) for key in [("mscale", 1), ("mscale_all_dim", 0)])
    return [speed * (1 - share) + speed / factor * share for speed, share in zip(plain, slowed)], above / below


def plain_logits(folder, tokens):
    config = json.loads((folder / "config.json").read_text())
    tensors = {name: array for path in folder.glob("*.safetensors") for name, array in mx.load(str(path)).items()}
    heads, count = config["num_attention_heads"], len(tokens)
    head_dim = config.get("head_dim", config["hidden_size"] // heads)
    turns, magnitude = speeds(config, head_dim)
    angles = mx.arange(count)[:, None] * mx.array(turns)

    def weight(name):
        if f"{name}.scales" not in tensors:
            return tensors[f"{name}.weight"].astype(mx.float32)
        own = config["quantization"].get(name, config["quantization"])
        parts = [tensors[f"{name}.weight"], tensors[f"{name}.scales"], tensors.get(f"{name}.biases")]
        return mx.dequantize(*parts, own["group_size"], own["bits"], own.get("mode", "affine")).astype(mx.float32)

    def linear(x, name):
        return x @ weight(name).T + tensors.get(f"{name}.bias", 0)

    def norm(x, name):
        return x / mx.sqrt((x * x).mean(axis=-1, keepdims=True) + config["rms_norm_eps"]) * weight(name)

    def rotate(x):
        a, b = (x[..., ::2], x[..., 1::2]) if config.get("rope_traditional") else mx.split(x, 2, axis=-1)
        cos, sin = mx.cos(angles), mx.sin(angles)
        return mx.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1) * magnitude

    def attention(x, name, index):
        q, k, v = (linear(x, f"{name}.{part}_proj").reshape(count, -1, head_dim).swapaxes(0, 1) for part in "qkv")
        if config["model_type"] == "qwen3":
            q, k = norm(q, f"{name}.q_norm"), norm(k, f"{name}.k_norm")
        skips = config["model_type"] == "smollm3" and index == 1
        if not skips and config.get("position_embedding_type") != "nope":
            q, k = rotate(q), rotate(k)
        k, v = (mx.repeat(part, heads // config["num_key_value_heads"], axis=0) for part in (k, v))
        window = config["sliding_window"] if "sliding_window" in config and index == 0 else count
        seen = mx.array([[0 <= query - key < window for key in range(count)] for query in range(count)])
        scores = q @ k.swapaxes(1, 2) * config.get("attention_multiplier", head_dim**-0.5)
        mixed = mx.softmax(mx.where(seen, scores, -mx.inf), axis=-1) @ v
        return linear(mixed.swapaxes(0, 1).reshape(count, -1), f"{name}.o_proj")

    def mlp(x, name):
        if config["model_type"] == "granitemoehybrid":
            gate, up = mx.split(linear(x, f"{name}.shared_mlp.input_linear"), 2, axis=1)
            return linear(gate / (1 + mx.exp(-gate)) * up, f"{name}.shared_mlp.output_linear")
        gate, up = linear(x, f"{name}.mlp.gate_proj"), linear(x, f"{name}.mlp.up_proj")
        return linear(gate / (1 + mx.exp(-gate)) * up, f"{name}.mlp.down_proj")

    x = weight("model.embed_tokens")[mx.array(tokens)] * config.get("embedding_multiplier", 1)
    residual = config.get("residual_multiplier", 1)
    for index in range(config["num_hidden_layers"]):
        name = f"model.layers.{index}"
        x = x + residual * attention(norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", index)
        x = x + residual * mlp(norm(x, f"{name}.post_attention_layernorm"), name)
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return linear(norm(x, "model.norm"), head) / config.get("logits_scaling", 1)


@pytest.mark.parametrize("shape", SHAPES)
def test_logits_and_greedy_tokens(shape, tmp_path):
    folder = tiny.write_model(tmp_path, **SHAPES[shape])
    engine = minigen.load(folder, dtype="float32")
    engine._batch.max_prefill_tokens = 100
    answer = engine.generate(PROMPT[:250], max_tokens=12, logit_bias={1: -100}).tokens
    tokens = PROMPT[:250] + answer
    expected = plain_logits(folder, tokens)
    assert mx.abs(engine.logits(tokens) - expected).max().item() < TOLERANCE
    expected[:, 1] = -100
    assert answer == expected[249:-1].argmax(axis=1).tolist()


@pytest.mark.parametrize("library", [blas.Blas(), blas.Blas(True), blas.Blas(True, True)])
def test_the_products_for_each_kind_of_blas(folder, monkeypatch, library):
    monkeypatch.setenv("MINIGEN_KERNELS", "cpu")
    monkeypatch.setattr(blas, "preload", lambda: library)
    monkeypatch.setattr(cpu, "SHARED_WEIGHTS", 10_000)
    engine = minigen.load(folder, dtype="float32")
    for count in (1, 7, 40):
        assert mx.abs(engine.logits(PROMPT[:count]) - plain_logits(folder, PROMPT[:count])).max().item() < TOLERANCE


def test_the_second_stream_is_handed_on_with_the_first(folder, monkeypatch):
    monkeypatch.setenv("MINIGEN_KERNELS", "cpu")
    monkeypatch.setattr(blas, "preload", lambda: blas.Blas(wants_blocks=True))
    monkeypatch.setattr(cpu, "SHARED_WEIGHTS", 10_000)
    made = []
    for _ in range(5):
        with minigen.load(folder, dtype="float32") as engine:
            engine.generate("Hello", max_tokens=2)
        made.append(cpu._second_stream.cache_info().currsize)
    assert made[0] > 0 and made == made[:1] * 5
