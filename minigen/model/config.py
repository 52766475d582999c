"""config.json, reduced to what the forward pass needs. A setting that would change the result is used or refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minigen.errors import ModelError
from minigen.files import read_model_json

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
DEFAULT_CONTEXT = 32_768

# Settings of related architectures, each with the value at which it does nothing.
NEUTRAL = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "attention_multiplier": None,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "clip_qkv": None,
    "no_rope_layers": None,
    "num_local_experts": 0,
    "num_experts": 0,
}


@dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    context: int  # the most tokens that a prompt and its answer may have together
    windows: tuple[int | None, ...]  # for each layer, how many tokens it sees, or None for all
    rope: dict[str, Any]
    rope_interleaved: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_head: bool | None  # None: tied unless the checkpoint has a head
    quantization: dict[str, Any]


def read_config(path: Path) -> Config:
    raw = {key: value for key, value in read_model_json(path).items() if value is not None}

    def size(key: str, default: int | None = None) -> int:
        value = raw.get(key, default)
        if type(value) is not int or value <= 0:
            raise ModelError(f"{path}: {key} must be a positive integer, not {value!r}")
        return value

    kind = raw.get("model_type")
    if kind not in MODEL_TYPES:
        raise ModelError(f"{path}: model_type {kind!r} is not supported; minigen runs {', '.join(MODEL_TYPES)}")
    names = raw.get("architectures", [])
    if not isinstance(names, list) or not all(str(name).endswith("ForCausalLM") for name in names):
        raise ModelError(f"{path}: architectures {names} is not a model that generates text")
    for key, neutral in NEUTRAL.items():
        if raw.get(key, neutral) != neutral:
            raise ModelError(f"{path}: {key} = {raw[key]!r} is not supported")
    if "quantization_config" in raw and "quantization" not in raw:
        raise ModelError(f"{path}: quantization_config (AWQ, GPTQ and so on) is not supported; use an MLX conversion")
    if not isinstance(raw.get("quantization", {}), dict):
        raise ModelError(f"{path}: quantization must be an object")
    heads = size("num_attention_heads")
    if heads % size("num_key_value_heads", heads):
        raise ModelError(f"{path}: num_attention_heads must be a multiple of num_key_value_heads")
    if type(raw.get("rms_norm_eps")) not in (int, float):
        raise ModelError(f"{path}: rms_norm_eps must be a number")

    context = size("max_position_embeddings", DEFAULT_CONTEXT)
    try:
        rope = _rope(raw, context)
        if rope["rope_type"] == "yarn":  # it is often switched on without raising max_position_embeddings
            context = max(context, int(rope["original_max_position_embeddings"] * rope.get("factor", 1)))
        windows = _windows(raw, size("num_hidden_layers"))
    except (TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"{path}: bad rope or sliding window settings: {error}") from error
    attention_bias = bool(raw.get("attention_bias"))
    return Config(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("intermediate_size"),
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", size("hidden_size") // heads),
        norm_eps=raw["rms_norm_eps"],
        context=context,
        windows=windows,
        rope=rope,
        rope_interleaved=bool(raw.get("rope_traditional") or raw.get("rope_interleaved")),
        qkv_bias=attention_bias or kind == "qwen2",
        output_bias=attention_bias and kind != "qwen2",
        mlp_bias=bool(raw.get("mlp_bias")),
        qk_norm=kind == "qwen3",
        tied_head=raw.get("tie_word_embeddings"),
        quantization=raw.get("quantization", {}),
    )


def _rope(raw: dict[str, Any], context: int) -> dict[str, Any]:
    """One dictionary from the older `rope_theta` and `rope_scaling` and the newer `rope_parameters`."""
    given = raw.get("rope_parameters", {}) | raw.get("rope_scaling", {})
    rope = {key: value for key, value in given.items() if value is not None}
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", raw.get("rope_theta", 1e6 if raw["model_type"] == "qwen2" else 1e4))
    rope.setdefault("original_max_position_embeddings", 8192 if rope["rope_type"] == "llama3" else context)
    return rope


def _windows(raw: dict[str, Any], layers: int) -> tuple[int | None, ...]:
    window = int(raw["sliding_window"]) if "sliding_window" in raw else None
    if "layer_types" in raw:
        if len(raw["layer_types"]) != layers or set(raw["layer_types"]) - {"full_attention", "sliding_attention"}:
            raise ValueError("layer_types needs full_attention or sliding_attention for each layer")
        return tuple(window if kind == "sliding_attention" else None for kind in raw["layer_types"])
    if raw["model_type"].startswith("qwen"):
        first = raw.get("max_window_layers", 28) if raw.get("use_sliding_window") else layers
        return tuple(window if layer >= first else None for layer in range(layers))
    return (window if raw["model_type"] == "mistral" else None,) * layers
