"""From a folder of files to a model, for a plain Llama checkpoint. `minigen.models` reads all the other kinds."""

import json
from pathlib import Path
from typing import Any

import mlx.core as mx

from minigen.core.errors import ModelError
from minigen.core.llama import Layer, Llama, Transform, mlp, rope, swiglu

BEYOND_THE_CORE = ["rope_scaling", "rope_parameters", "quantization", "attention_bias", "mlp_bias", "layer_types"]

Json = dict[str, Any]  # an object


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} is missing, cut short or not JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def read_tensors(paths: list[Path]) -> dict[str, mx.array]:
    """MLX is lazy: a tensor is read from its file only when it is first needed."""
    tensors: dict[str, mx.array] = {}
    for path in paths:
        try:
            tensors.update(mx.load(str(path)))  # type: ignore[arg-type]
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"{path} is missing, cut short or not a safetensors file: {error}") from error
    return tensors


def linear(weight: mx.array) -> Transform:
    """The product with a matrix of [outputs, inputs]."""
    return lambda x: x @ weight.T


def load(folder: Path) -> Llama:
    config = read_json(folder / "config.json")
    if config.get("model_type") != "llama" or any(map(config.get, BEYOND_THE_CORE)):
        raise ModelError(f"the core alone runs only a Llama with none of {', '.join(BEYOND_THE_CORE)}")
    tensors = read_tensors(sorted(folder.glob("model*.safetensors")))
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    freqs = config.get("rope_theta", 1e4) ** (mx.arange(0, head_dim, 2) / head_dim)
    shared_rope = rope(freqs, interleaved=bool(config.get("rope_interleaved") or config.get("rope_traditional")))

    def weight(prefix: str, *names: str) -> mx.array:
        return mx.concatenate([tensors[f"{prefix}{name}.weight"] for name in names]).astype(mx.float32)

    def layer(index: int) -> Layer:
        prefix = f"model.layers.{index}."
        gate_up, down = weight(prefix + "mlp.", "gate_proj", "up_proj"), weight(prefix + "mlp.", "down_proj")
        return Layer(
            index,
            attention_norm=weight(prefix, "input_layernorm"),
            qkv=linear(weight(prefix + "self_attn.", "q_proj", "k_proj", "v_proj")),
            rope=shared_rope,
            output=linear(weight(prefix + "self_attn.", "o_proj")),
            mlp_norm=weight(prefix, "post_attention_layernorm"),
            mlp=mlp(linear(gate_up), swiglu, linear(down)),
            scale=head_dim**-0.5,
        )

    embeddings = weight("model.", "embed_tokens")  # [vocabulary, hidden]; small models use them as the head too
    return Llama(
        embed=lambda tokens: embeddings[tokens],
        layers=[layer(index) for index in range(config["num_hidden_layers"])],
        norm=weight("model.", "norm"),
        lm_head=linear(weight("", "lm_head") if "lm_head.weight" in tensors else embeddings),
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        norm_eps=config["rms_norm_eps"],
    )
