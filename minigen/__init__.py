"""minigen: a small Llama engine on MLX whose output always matches a regex, a grammar or a JSON Schema."""

import contextlib
import importlib
import os

from minigen.core.errors import ConstraintError, MinigenError, ModelError, RequestError

TYPE_CHECKING = False  # importing it from `typing` would double the time of `import minigen`
if TYPE_CHECKING:
    from minigen.api.engine import Engine
    from minigen.api.loading import load
    from minigen.api.stream import Stream
    from minigen.constraint import Choice, Constraint, Grammar, JsonSchema, Regex
    from minigen.core.vocabulary import Vocabulary
    from minigen.engine.job import Job
    from minigen.engine.request import Request, Result, ToolCall
    from minigen.masks.guide import Guide

__version__ = "0.4.0"

__all__ = [
    "Choice",
    "Constraint",
    "ConstraintError",
    "Engine",
    "Grammar",
    "Guide",
    "Job",
    "JsonSchema",
    "MinigenError",
    "ModelError",
    "Regex",
    "Request",
    "RequestError",
    "Result",
    "Stream",
    "ToolCall",
    "Vocabulary",
    "load",
]

# Each name is imported on first use, so that `import minigen` and `minigen --help` load no model code.
_HOMES = {
    "Guide": "masks.guide",
    **dict.fromkeys(["Choice", "Constraint", "Grammar", "JsonSchema", "Regex"], "constraint"),
    "Engine": "api.engine",
    "load": "api.loading",
    **dict.fromkeys(["Request", "Result", "ToolCall"], "engine.request"),
    "Job": "engine.job",
    "Stream": "api.stream",
    "Vocabulary": "core.vocabulary",
}

# Both of these must come before MLX is loaded. On CUDA, its check on cuDNN's plans would end a long answer.
os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
with contextlib.suppress(ModuleNotFoundError):  # the core also runs with the rest of the package deleted
    importlib.import_module("minigen.blas").preload()


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'minigen' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"minigen.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
