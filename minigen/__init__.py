"""minigen: a small Llama engine on MLX whose output always matches a regular expression or a JSON Schema."""

import importlib
from typing import TYPE_CHECKING, Any

from minigen import blas as _blas
from minigen.errors import ConstraintError, MinigenError, ModelError, RequestError

if TYPE_CHECKING:
    from minigen.automata.guide import Guide
    from minigen.constraint import Choice, Grammar, JsonSchema, Regex
    from minigen.core.vocabulary import Vocabulary
    from minigen.engine.engine import Engine, load
    from minigen.engine.request import Request, Result

__all__ = [
    "Choice",
    "ConstraintError",
    "Engine",
    "Grammar",
    "Guide",
    "JsonSchema",
    "MinigenError",
    "ModelError",
    "Regex",
    "Request",
    "RequestError",
    "Result",
    "Vocabulary",
    "load",
]

# Each name is imported on first use, so that `import minigen` and `minigen --help` load no model code.
_HOMES = {
    "Guide": "automata.guide",
    **dict.fromkeys(["Choice", "Grammar", "JsonSchema", "Regex"], "constraint"),
    **dict.fromkeys(["Engine", "load"], "engine.engine"),
    **dict.fromkeys(["Request", "Result"], "engine.request"),
    "Vocabulary": "core.vocabulary",
}

_blas.preload_openblas()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'minigen' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"minigen.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
