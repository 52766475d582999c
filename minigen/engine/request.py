"""What goes into the engine and what comes out."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from minigen.constraint.kinds import Constraint
from minigen.errors import RequestError

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
FinishReason = Literal["stop", "length", "repetition", "cancelled", "error"]

MAX_STOP_STRINGS, MAX_STOP_LENGTH = 64, 1000
# name: (type, lowest, highest)
RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 1, 2**63),
    "temperature": (float, 0, 1e6),
    "top_k": (int, 0, 2**63),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**64 - 1),
    "repetition_penalty": (float, 1e-3, 1e3),
    "presence_penalty": (float, -1e6, 1e6),
    "frequency_penalty": (float, -1e6, 1e6),
    "logprobs": (int, 0, 20),
}


@dataclass(frozen=True)
class Request:
    """A prompt and how to answer it. docs/python.md describes each option."""

    prompt: Prompt
    _: KW_ONLY
    constraint: Constraint | None = None
    max_tokens: int = 512
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None
    raw: bool = False
    stop_loops: bool = True

    def __post_init__(self) -> None:
        for name, limits in RANGES.items():
            if getattr(self, name) is not None or name == "max_tokens":
                check_number(name, getattr(self, name), *limits)
        for name in ("raw", "stop_loops"):
            if not isinstance(getattr(self, name), bool):
                raise RequestError(f"{name} must be true or false, not {getattr(self, name)!r:.40}")
        if self.constraint is not None and not isinstance(self.constraint, Constraint):
            raise RequestError(
                f"constraint must be a Regex, Choice or JsonSchema, not {type(self.constraint).__name__}"
            )
        if self.stop and self.constraint:
            raise RequestError("stop cannot be combined with a constraint, as it could cut a valid answer short")
        # Copies, so that the caller's later changes cannot reach a request that is running.
        object.__setattr__(self, "prompt", _checked_prompt(self.prompt, self.raw))
        object.__setattr__(self, "stop", _checked_stop(self.stop))
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))


class Logprob(NamedTuple):
    """A token's log-probability under the model's own distribution, before masks and penalties."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens there, best first, as (token, logprob)


@dataclass(frozen=True)
class Result:
    text: str
    value: Any
    tokens: list[int]
    finish_reason: FinishReason
    error: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    steps: int = 0
    logprobs: list[Logprob] | None = field(default=None, repr=False)


def check_number(name: str, value: Any, kind: type, lowest: float, highest: float) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, int if kind is int else int | float)
        or not lowest <= value <= highest
    ):
        limits = f"of at least {lowest}" if highest == 2**63 else f"from {lowest} to {highest}"
        raise RequestError(f"{name} must be {'an integer' if kind is int else 'a number'} {limits}, not {value!r:.40}")


def _checked_prompt(prompt: Any, raw: bool) -> Prompt:
    if not isinstance(prompt, str | list | tuple):
        raise RequestError(f"prompt must be a string, a list of messages or of token ids, not {type(prompt).__name__}")
    if not prompt:
        raise RequestError("prompt is empty")
    if isinstance(prompt, str):
        return prompt
    if all(type(token) is int for token in prompt):
        return tuple(prompt)
    if raw:
        raise RequestError("raw needs a prompt of text or token ids, not messages")
    for index, message in enumerate(prompt):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f"prompt[{index}] must be a message with a role, or else all entries token ids")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise RequestError(f"prompt[{index}] needs a string as its content")
    return tuple(copy.deepcopy(dict(message)) for message in prompt)


def _checked_stop(stop: Any) -> tuple[str, ...]:
    texts = () if stop is None else tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if len(texts) > MAX_STOP_STRINGS:
        raise RequestError(f"stop has {len(texts)} strings; the limit is {MAX_STOP_STRINGS}")
    for text in texts:
        if (
            not isinstance(text, str)
            or not 0 < len(text) <= MAX_STOP_LENGTH
            or text.encode(errors="ignore").decode() != text
        ):
            raise RequestError(f"stop must hold strings of 1 to {MAX_STOP_LENGTH} characters, not {text!r:.40}")
    return texts


def _checked_bias(bias: Any) -> Mapping[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        raise RequestError("logit_bias must map token ids to numbers")
    for token, amount in bias.items():
        check_number("logit_bias's token id", token, int, 0, 2**63)
        check_number(f"logit_bias[{token}]", amount, float, -1e30, 1e30)
    return dict(bias)
