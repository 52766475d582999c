"""From the flags that the commands share to an engine, a constraint and a request."""

import dataclasses
import os
import sys
from argparse import Namespace
from typing import Any

import minigen
from minigen import blas, device, files
from minigen.constraint.kinds import Constraint


def say(message: str, end: str = "\n") -> None:
    """Standard output holds only the answer, so everything else goes to standard error."""
    print(message, end=end, file=sys.stderr, flush=True)


def load_engine(arguments: Namespace) -> "minigen.Engine":
    names = ("revision", "dtype", "max_batch", "drafting", "prefix_cache_bytes", "kv_cache_bytes")
    return minigen.load(arguments.model, **{name: getattr(arguments, name) for name in names})


def advise_on_blas() -> None:
    if (advice := blas.preload_openblas()) and device.on_cpu():
        say(f"minigen: {advice}")


def constraint_from(arguments: Namespace) -> Constraint | None:
    if arguments.regex is not None:
        return minigen.Regex(arguments.regex)
    if arguments.choice is not None:
        return minigen.Choice(arguments.choice)
    if (source := arguments.schema) is None:
        return None
    inline = not os.path.exists(source) and source.lstrip().startswith(("{", "[", "true", "false"))
    try:
        schema = source if inline else files.read_text(source)
        return minigen.JsonSchema(schema, extra_keys=arguments.extra_keys, whitespace=arguments.whitespace)
    except minigen.ConstraintError as error:
        raise minigen.ConstraintError(f"{'--schema' if inline else source}: {error}") from None


def request_options(arguments: Namespace) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(minigen.Request) if field.name != "prompt"]
    return {name: getattr(arguments, name) for name in names if name in arguments} | {
        "constraint": constraint_from(arguments)
    }


def with_system(prompt: Any, system: str | None) -> Any:
    """Put a system message first, unless the prompt has its own."""
    if system is None or not prompt or not isinstance(prompt, str | list):
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages[0], dict):
        raise minigen.RequestError("a system message needs a prompt of text or messages")
    if messages[0].get("role") == "system":
        return prompt
    return [{"role": "system", "content": system}, *messages]
