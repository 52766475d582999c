"""Rotary position embeddings. Each kind of scaling only changes how slowly each pair of dimensions turns."""

import math
from typing import Any

import mlx.core as mx

from minigen.errors import ModelError
from minigen.model.config import Config

COMMON_SETTINGS = {"rope_type", "rope_theta", "original_max_position_embeddings", "factor"}
SETTINGS = {
    "default": set(),
    "linear": set(),
    "llama3": {"low_freq_factor", "high_freq_factor"},
    "yarn": {"beta_fast", "beta_slow", "mscale", "mscale_all_dim", "attention_factor", "truncate", "finetuned"},
}


class Rope:
    def __init__(self, config: Config) -> None:
        settings, dims = dict(config.rope), config.head_dim
        kind = settings["rope_type"]
        if not isinstance(kind, str) or kind not in SETTINGS:
            raise ModelError(f"config.json: rope scaling of type {kind!r} is not supported")
        if settings.get("partial_rotary_factor") == 1:
            del settings["partial_rotary_factor"]
        if unknown := settings.keys() - COMMON_SETTINGS - SETTINGS[kind]:
            raise ModelError(f"config.json: the rope setting {min(unknown)} is not supported")
        try:
            periods = [settings["rope_theta"] ** (index / dims) for index in range(0, dims, 2)]
            # A pair keeps its speed (share 0), is slowed by the whole factor (share 1), or lies between.
            factor = 1 if kind == "default" else settings["factor"]
            shares = _slowed_shares(settings, periods)
            periods = [period / (1 - share + share / factor) for period, share in zip(periods, shares)]
            self.magnitude = _yarn_magnitude(settings) if kind == "yarn" else 1.0  # scales queries and keys
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise ModelError(f"config.json: a setting of {kind} rope is missing or wrong: {error}") from error

        # A pair is two neighbouring dimensions, or one from each half.
        pair_of = mx.arange(dims) // 2 if config.rope_interleaved else mx.arange(dims) % (dims // 2)
        self._speeds = mx.reciprocal(mx.array(periods))[pair_of]  # radians a position: [head_dim]
        paired = pair_of[:, None] == pair_of
        self._quarter_turn = mx.sign(mx.arange(dims) - mx.arange(dims)[:, None]) * paired  # (a, b) to (-b, a)
        mx.eval(self._speeds, self._quarter_turn)  # a lazy array could not be used from another thread

    def rotations(self, positions: mx.array, dtype: mx.Dtype) -> mx.array:
        """For each position, the matrix that turns all pairs: [positions, head_dim, head_dim]. Layers share it."""
        angles = positions[:, None, None] * self._speeds
        return (mx.cos(angles) * mx.eye(self._speeds.size) + mx.sin(angles) * self._quarter_turn).astype(dtype)


def _slowed_shares(settings: dict[str, Any], periods: list[float]) -> list[float]:
    trained = settings["original_max_position_embeddings"]
    if settings["rope_type"] == "llama3":
        low, high = settings.get("low_freq_factor", 1.0), settings.get("high_freq_factor", 4.0)
        shares = [(high - trained / (2 * math.pi * period)) / (high - low or 1e-9) for period in periods]
    elif settings["rope_type"] == "yarn":
        low, high = (
            len(periods) * math.log(trained / (2 * math.pi * turns), settings["rope_theta"])
            for turns in (settings.get("beta_fast", 32), settings.get("beta_slow", 1))
        )
        if settings.get("truncate", True):
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * len(periods) - 1)
        shares = [(pair - low) / (high - low or 0.001) for pair in range(len(periods))]
    else:
        shares = [1.0] * len(periods)
    return [min(max(share, 0.0), 1.0) for share in shares]


def _yarn_magnitude(settings: dict[str, Any]) -> float:
    growth = 0.1 * math.log(max(settings["factor"], 1))
    default = (1 + growth * settings.get("mscale", 1)) / (1 + growth * settings.get("mscale_all_dim", 0))
    return settings.get("attention_factor", default)
