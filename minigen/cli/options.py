"""From the flags that the commands share to an engine, a constraint and a request.

A flag means what the field of the same name means in a batch file, so flags are first turned into such fields.
"""

import dataclasses
import json
import os
import re
import sys
from argparse import Namespace
from typing import Any

import minigen
from minigen import blas
from minigen.cli import files
from minigen.constraint.recent import from_json
from minigen.core.load import Json
from minigen.models import device

MAX_FILE_BYTES = 64 << 20  # for what a flag names. A schema has a limit of its own, but it does not count indents.
CONSTRAINTS = ("schema", "regex", "choice", "grammar")
DEFAULTS = {field.name: field.default for field in dataclasses.fields(minigen.Request) if field.name != "prompt"}


def say(message: str, end: str = "\n") -> None:
    """Standard output holds only the answer, so everything else goes to standard error."""
    print(message, end=end, file=sys.stderr, flush=True)


def load_engine(arguments: Namespace) -> "minigen.Engine":
    names = ("revision", "dtype", "max_batch", "drafting", "prefix_cache_bytes", "kv_cache_bytes")
    return minigen.load(arguments.model, **{name: getattr(arguments, name) for name in names})


def advise_on_blas() -> None:
    if (advice := blas.preload().advice) and device.on_cpu():
        say(f"minigen: {advice}")


def read_json(source: str, flag: str) -> Any:
    """The value of a flag that takes a file or inline JSON."""
    inline = not os.path.exists(source) and source.lstrip().startswith(("{", "[", "true", "false"))
    try:
        return json.loads(source if inline else files.read_text(source, MAX_FILE_BYTES))
    except (ValueError, RecursionError) as error:
        raise minigen.MinigenError(f"{flag if inline else source} is not JSON: {error}") from None


def fields_from(arguments: Namespace) -> Json:
    """The constraint and the request's options, where they are not the defaults. Files that they name are read."""
    flags = vars(arguments)
    fields = {name: flags[name] for name in (*CONSTRAINTS, *DEFAULTS) if name in flags}
    fields = {name: value for name, value in fields.items() if value != DEFAULTS.get(name)}
    for name in fields.keys() & {"schema", "tools", "template_options"}:
        fields[name] = read_json(fields[name], f"--{name.replace('_', '-')}")
    if "grammar" in fields and "::=" not in fields["grammar"]:
        fields["grammar"] = files.read_text(fields["grammar"], MAX_FILE_BYTES)
    if fields.get("tool_choice", "none") not in ("required", "none"):
        fields["tool_choice"] = {"type": "function", "function": {"name": fields["tool_choice"]}}
    return fields


def options_from(fields: dict[str, Any], arguments: Namespace) -> dict[str, Any]:
    """The same fields as the arguments of a `Request`."""
    options = {name: value for name, value in fields.items() if name not in CONSTRAINTS}
    schema_options = {name: getattr(arguments, name) for name in ("extra_keys", "whitespace") if name in arguments}
    for kind in fields.keys() & CONSTRAINTS:
        options["constraint"] = from_json(kind, json.dumps(fields[kind]), **schema_options)
    return options


def request_options(arguments: Namespace) -> dict[str, Any]:
    fields = fields_from(arguments)
    try:
        return options_from(fields, arguments)
    except minigen.ConstraintError as error:
        [kind] = fields.keys() & CONSTRAINTS
        is_file = kind in ("schema", "grammar") and os.path.exists(getattr(arguments, kind))
        raise minigen.ConstraintError(f"{getattr(arguments, kind) if is_file else '--' + kind}: {error}") from None


def for_prompt(defaults: Json, prompt: Any) -> Json:
    """`--system` is only a default, so a conversation's own system message takes its place."""
    first = prompt[0] if isinstance(prompt, list) and prompt else None
    has_its_own = isinstance(first, dict) and first.get("role") in ("system", "developer")
    return {name: value for name, value in defaults.items() if name != "system" or not has_its_own}


def harmless(line: str) -> str:
    """A line of JSON, without the controls that JSON leaves raw and a terminal might obey."""
    return re.sub("[\x7f-\x9f]", lambda control: f"\\u{ord(control[0]):04x}", line)
