"""config.json, reduced to what the forward pass needs. A setting that would change the result is used or refused."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from minigen.core.errors import ModelError
from minigen.core.load import Json, read_json
from minigen.models.experts import Routing
from minigen.models.rope import RopeSettings, read_rope

GRANITES = ("granite", "granitemoe", "granitemoehybrid")
MIXTURES = ("qwen3_moe", "mixtral", "granitemoe")
MODEL_TYPES = sorted(
    {"llama", "mistral", "mistral3", "qwen2", "qwen3", "smollm3", "gemma3", "gemma3_text", "phi3", *GRANITES, *MIXTURES}
)
TEXT_MODELS = {"gemma3": "gemma3_text", "mistral3": "mistral"}  # inside the models that also read images
ELSEWHERE = "What mlx-lm runs can have minigen's constraints, through constraint.logits_processor."
DEFAULT_CONTEXT = 32_768


# What a family means where config.json is silent. Gemma's files leave out most of their sizes.
DEFAULTS: dict[str, Json] = {
    "qwen2": {"rope_theta": 1e6},
    "smollm3": {"rope_theta": 2e6},
    "mixtral": {"rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2},
    "gemma3_text": {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "query_pre_attn_scalar": 256, "rms_norm_eps": 1e-6}
    | {"sliding_window": 4096, "sliding_window_pattern": 6, "max_position_embeddings": 131_072},
}
# Settings of related architectures: the value at which each does nothing, and the families that may have another.
NEUTRAL: dict[str, tuple[Any, tuple[str, ...]]] = {
    "hidden_act": ("silu", ("gemma3_text",)),  # Gemma reads the next one instead
    "hidden_activation": ("gelu_pytorch_tanh", ()),
    "normalization_function": ("rmsnorm", ()),
    "attn_logit_softcapping": (None, ()),
    "final_logit_softcapping": (None, ()),
    "use_bidirectional_attention": (False, ()),
    "clip_qkv": (None, ()),
    "lm_head_bias": (False, ()),
    "quantize_activations": (False, ()),
    "num_local_experts": (0, MIXTURES),
    "num_experts": (0, MIXTURES),
    "no_rope_layers": (None, ("smollm3",)),
    "attention_multiplier": (None, GRANITES),
    "embedding_multiplier": (1, GRANITES),
    "residual_multiplier": (1, GRANITES),
    "logits_scaling": (1, GRANITES),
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
    windows: list[int | None]  # for each layer, how many tokens it sees, or None for all
    ropes: list[RopeSettings | None]  # for each layer
    routing: Routing | None
    expert_sizes: list[int | None]  # for each layer, the intermediate size of its experts, if it has any
    is_gemma: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_head: bool | None  # None: tied unless the checkpoint has a head
    quantization: Json


def read_config(folder: Path, dtype: str | None = None) -> Config:
    path = folder / "config.json"
    try:
        raw = _normalized(read_json(path))
        _refuse_unsupported(raw)
        if raw["model_type"] == "gemma3_text" and dtype == "float16":
            raise ValueError("Gemma 3 overflows in float16; use bfloat16 or float32")
        return _config(raw)
    except (TypeError, ValueError, AttributeError) as error:
        advice = f". {ELSEWHERE}" if "supported" in str(error) else ""
        raise ModelError(f"{path}: {error}{advice}") from error


def _normalized(raw: Json) -> Json:
    """The settings of the text model, with its family's defaults and without nulls."""
    if inner := TEXT_MODELS.get(str(raw.get("model_type"))):
        raw = (
            raw
            | {"model_type": inner, "tie_word_embeddings": None}
            | raw.get("text_config", {})
            | {"architectures": []}
        )
    if raw.get("model_type") == "granitemoehybrid" and raw.get("position_embedding_type", "rope") is None:
        raw = raw | {"position_embedding_type": "nope"}
    return DEFAULTS.get(str(raw.get("model_type")), {}) | {key: raw[key] for key in raw if raw[key] is not None}


def _refuse_unsupported(raw: Json) -> None:
    kind = raw.get("model_type")
    if kind not in MODEL_TYPES:
        raise ValueError(f"model_type {kind!r} is not supported; minigen runs {', '.join(MODEL_TYPES)}")
    names = raw.get("architectures", [])
    if not isinstance(names, list) or not all(str(name).endswith("ForCausalLM") for name in names):
        raise ValueError(f"architectures {names} is not supported, as it does not generate text")
    # A Granite 4.0 without `layer_types` is made of state-space layers throughout.
    layer_types = raw.get("layer_types", ["mamba"] if kind == "granitemoehybrid" else [])
    if others := set(layer_types) - {"attention", "full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types has {min(others)!r}; only attention is supported, not state-space layers")
    for key, (neutral, families) in NEUTRAL.items():
        if kind not in families and raw.get(key, neutral) != neutral:
            raise ValueError(f"{key} = {raw[key]!r} is not supported")
    if "quantization_config" in raw and "quantization" not in raw:
        raise ValueError("quantization_config (AWQ, GPTQ and so on) is not supported; use an MLX conversion")
    if not isinstance(raw.get("quantization", {}), dict):
        raise ValueError("quantization must be an object")
    for settings in [raw.get("quantization", {}), *raw.get("quantization", {}).values()]:
        if isinstance(settings, dict) and settings.get("mode", "affine") not in ("affine", "mxfp4", "mxfp8", "nvfp4"):
            raise ValueError(f"quantization in mode {settings['mode']!r} is not supported")


def _config(raw: Json) -> Config:
    def size(key: str, default: int | None = None) -> int:
        value = raw.get(key, default)
        if type(value) is not int or value <= 0:
            raise ValueError(f"{key} must be a positive integer, not {value!r}")
        return value

    def number(key: str, default: Any = None) -> float:
        value: Any = raw.get(key, default)
        if type(value) not in (int, float) or not value > 0:
            raise ValueError(f"{key} must be a positive number, not {value!r}")
        return value

    kind, heads, layers = raw["model_type"], size("num_attention_heads"), size("num_hidden_layers")
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", size("hidden_size") // heads)
    if heads % kv_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    context = size("max_position_embeddings", DEFAULT_CONTEXT)
    rotates = _for_each_layer("no_rope_layers", _rotates(raw, layers, size("no_rope_layer_interval", 4)), layers)
    windows = _for_each_layer("layer_types", _windows(raw, rotates, size("sliding_window_pattern", 1)), layers)
    ropes = [read_rope(_for_layer(raw, bool(window)), head_dim, context) for window in windows]
    expert_sizes: list[int | None] = [None] * layers
    routing, is_gemma = None, kind == "gemma3_text"
    if kind in MIXTURES:
        count = size("num_experts" if "num_experts" in raw else "num_local_experts")
        routing = Routing(count, size("num_experts_per_tok"), kind != "qwen3_moe" or bool(raw.get("norm_topk_prob")))
        if routing.chosen > count:
            raise ValueError(f"num_experts_per_tok must be at most the number of experts, {count}")
        inner, step = size("moe_intermediate_size", size("intermediate_size")), size("decoder_sparse_step", 1)
        dense = [layer in raw.get("mlp_only_layers", ()) or (layer + 1) % step for layer in range(layers)]
        expert_sizes = [None if is_dense else inner for is_dense in dense]
    # Gemma was trained with its embeddings' scale rounded so.
    embedding_scale = mx.array(size("hidden_size") ** 0.5, mx.bfloat16).item() if is_gemma else 1
    attention_scale = (number("query_pre_attn_scalar") if is_gemma else head_dim) ** -0.5
    attention_bias = bool(raw.get("attention_bias"))
    return Config(
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("shared_intermediate_size", size("intermediate_size")),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=number("rms_norm_eps"),
        context=max(context, *(rope.reach for rope in ropes)),
        windows=windows,
        ropes=[rope if does else None for rope, does in zip(ropes, rotates)],
        routing=routing,
        expert_sizes=expert_sizes,
        is_gemma=is_gemma,
        attention_scale=number("attention_multiplier", 1 if kind in GRANITES else attention_scale),
        embedding_scale=number("embedding_multiplier", embedding_scale),
        residual_scale=number("residual_multiplier", 1),
        logit_scale=1 / number("logits_scaling", 1),
        qkv_bias=attention_bias or kind == "qwen2",
        output_bias=attention_bias and kind != "qwen2",
        mlp_bias=bool(raw.get("mlp_bias")),
        qk_norm=kind in ("qwen3", "qwen3_moe", "gemma3_text"),
        tied_head=raw.get("tie_word_embeddings"),
        quantization=raw.get("quantization", {}),
    )


def _for_each_layer(key: str, values: list[Any], layers: int) -> list[Any]:
    if len(values) != layers:
        raise ValueError(f"{key} needs one entry for each of the {layers} layers")
    return values


def _windows(raw: Json, rotates: list[bool], pattern: int) -> list[int | None]:
    window, layers = raw.get("sliding_window"), range(len(rotates))
    if window is not None and type(window) is not int:
        raise ValueError(f"sliding_window must be an integer, not {window!r}")
    if "layer_types" in raw:
        return [window if kind == "sliding_attention" else None for kind in raw["layer_types"]]
    is_asked = raw.get("use_sliding_window")
    match raw["model_type"]:
        case "qwen2" | "qwen3":
            slides = [is_asked and layer >= raw.get("max_window_layers", 28) for layer in layers]
        case "smollm3":
            slides = [is_asked and not does for does in rotates]
        case "gemma3_text":
            slides = [(layer + 1) % pattern for layer in layers]
        case kind:
            slides = [kind in ("mistral", "mixtral", "phi3") or (kind == "qwen3_moe" and is_asked) for _ in layers]
    return [window if does else None for does in slides]


def _for_layer(raw: Json, has_window: bool) -> Json:
    """Gemma's window layers have a rope of their own, which is never stretched."""
    if raw["model_type"] != "gemma3_text":
        return raw
    given = raw.get("rope_parameters", {})
    if has_window:
        local = {"rope_theta": raw["rope_local_base_freq"], "rope_scaling": {}}
        return raw | local | {"rope_parameters": given.get("sliding_attention", {})}
    return raw | {"rope_parameters": given.get("full_attention", given)}


def _rotates(raw: Json, layers: int, interval: int) -> list[bool]:
    if raw["model_type"] == "smollm3":  # despite its name, `no_rope_layers` has a 1 for each layer that rotates
        return list(map(bool, raw.get("no_rope_layers", [(layer + 1) % interval for layer in range(layers)])))
    embedding = raw.get("position_embedding_type", "rope") if raw["model_type"] in GRANITES else "rope"
    if embedding not in ("rope", "nope"):
        raise ValueError(f"position_embedding_type {embedding!r} is not supported")
    return [embedding == "rope"] * layers
