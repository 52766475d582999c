"""Rope scaling, which stretches a model's context. Each kind only changes how slowly each pair of dimensions turns."""

import math
from typing import NamedTuple

from minigen.core.load import Json

COMMON_SETTINGS = {"rope_type", "rope_theta", "original_max_position_embeddings", "factor", "partial_rotary_factor"}
SETTINGS = {
    "default": set(),
    "linear": set(),
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "yarn": {"beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", "truncate"},
    "longrope": {"long_factor", "short_factor", "attention_factor"},
}
WITHOUT_EFFECT = {"finetuned", "attn_factor", "extrapolation_factor"}  # neither transformers nor mlx-lm reads these


class RopeSettings(NamedTuple):
    freqs: tuple[float, ...]  # fewer than half of a head, if only a part of it turns
    interleaved: bool
    magnitude: float = 1  # scales what turns of queries and keys
    reach: int = 0  # yarn is often switched on without raising max_position_embeddings


def read_rope(config: Json, head_dim: int, context: int) -> RopeSettings:
    settings = _settings(config, context)
    kind = settings["rope_type"]
    if not isinstance(kind, str) or kind not in SETTINGS:
        raise ValueError(f"rope scaling of type {kind!r} is not supported")
    if unknown := settings.keys() - COMMON_SETTINGS - SETTINGS[kind] - WITHOUT_EFFECT:
        raise ValueError(f"the rope setting {min(unknown)} is not supported")
    try:
        dims = int(head_dim * settings["partial_rotary_factor"])
        if not 0 < dims <= head_dim or dims % 2:
            raise ValueError(f"head_dim and partial_rotary_factor leave {dims} dimensions to turn")
        freqs = [settings["rope_theta"] ** (index / dims) for index in range(0, dims, 2)]
        interleaved = bool(config.get("rope_traditional") or config.get("rope_interleaved"))
        if kind == "longrope":
            # Always the long factors, as in mlx-lm. A switch in mid-answer would spoil the cached keys.
            slowed = tuple(freq * factor for freq, factor in zip(freqs, settings["long_factor"], strict=True))
            return RopeSettings(slowed, interleaved, _longrope_magnitude(settings, context))
        # A pair keeps its speed (share 0), is slowed by the whole factor (share 1), or lies between.
        factor = 1 if kind == "default" else settings["factor"]
        shares = _slowed_shares(settings, freqs)
        slowed = tuple(freq / (1 - share + share / factor) for freq, share in zip(freqs, shares))
        if kind != "yarn":
            return RopeSettings(slowed, interleaved)
        reach = int(settings["original_max_position_embeddings"] * factor)
        return RopeSettings(slowed, interleaved, _yarn_magnitude(settings), reach)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise ValueError(f"a setting of {kind} rope is missing or wrong: {error}") from error


def _settings(config: Json, context: int) -> Json:
    """One dictionary from the older `rope_theta` and `rope_scaling` and the newer `rope_parameters`."""
    given = [config.get("rope_parameters", {}), config.get("rope_scaling", {})]
    if not all(isinstance(part, dict) for part in given):
        raise ValueError("rope_parameters and rope_scaling must be objects")
    settings = {key: value for part in given for key, value in part.items() if value is not None}
    settings.setdefault("rope_type", settings.pop("type", "default"))
    if settings["rope_type"] == "su":  # its first name
        settings["rope_type"] = "longrope"
    trained = 8192 if settings["rope_type"] == "llama3" else context
    for key, default in {"rope_theta": 1e4, "partial_rotary_factor": 1}.items():
        settings.setdefault(key, config.get(key, default))
    trained = config.get("original_max_position_embeddings", trained) if config["model_type"] == "phi3" else trained
    settings.setdefault("original_max_position_embeddings", trained)
    if settings["partial_rotary_factor"] != 1 and config["model_type"] != "phi3":
        raise ValueError(f"partial_rotary_factor = {settings['partial_rotary_factor']!r} is not supported")
    return settings


def _slowed_shares(settings: Json, freqs: list[float]) -> list[float]:
    trained = settings["original_max_position_embeddings"]
    if settings["rope_type"] == "llama3":
        low, high = settings.get("low_freq_factor", 1.0), settings.get("high_freq_factor", 4.0)
        shares = [(high - trained / (2 * math.pi * freq)) / (high - low or 1e-9) for freq in freqs]
    elif settings["rope_type"] == "yarn":
        low, high = (
            len(freqs) * math.log(trained / (2 * math.pi * turns), settings["rope_theta"])
            for turns in (settings.get("beta_fast", 32), settings.get("beta_slow", 1))
        )
        if settings.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * len(freqs) - 1)
        shares = [(pair - low) / (high - low or 0.001) for pair in range(len(freqs))]
    else:
        shares = [1.0] * len(freqs)
    return [min(max(share, 0.0), 1.0) for share in shares]


def _yarn_magnitude(settings: Json) -> float:
    growth = 0.1 * math.log(max(settings["factor"], 1))
    default = (1 + growth * settings.get("mscale", 1)) / (1 + growth * settings.get("mscale_all_dim", 0))
    return settings.get("attention_factor", default)


def _longrope_magnitude(settings: Json, context: int) -> float:
    trained = settings["original_max_position_embeddings"]
    stretch = max(settings.get("factor", context / trained), 1)
    return settings.get("attention_factor", math.sqrt(1 + math.log(stretch, trained)))
