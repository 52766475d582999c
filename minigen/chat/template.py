"""The model's own chat template. It is code from a download, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from minigen.core.errors import ModelError, RequestError
from minigen.core.load import Json


class GenerationBlocks(jinja2.ext.Extension):
    """Some templates mark the assistant's text for training. The marks render as nothing."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own would sort keys and escape "<"


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer_config: Json, special_tokens: dict[str, str]) -> None:
        self.special_tokens = special_tokens
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[GenerationBlocks, jinja2.ext.loopcontrols]
        )
        environment.filters.update(tojson=_to_json, safe=str)  # Jinja's `safe` would escape what is added to its result
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            sources = {name: text for name, text in _sources(folder, tokenizer_config).items() if text}
            self.templates = {name: environment.from_string(text) for name, text in sources.items()}
        except (jinja2.TemplateError, OSError, ValueError, TypeError, KeyError) as error:
            raise ModelError(f"the chat template in {folder} cannot be read: {error}") from error
        self.exists = "default" in sources
        self.source = "".join(sources.values())

    def render(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Any] = (), variables: Mapping[str, Any] = {}
    ) -> str:
        if not self.exists:
            raise RequestError("prompt is a list of messages, but this model has no chat template; pass a string")
        uses_tools = bool(tools) or any(message.get("tool_calls") for message in messages)
        name = "tool_use" if uses_tools and "tool_use" in self.templates else "default"
        messages = [{key: value for key, value in message.items() if value is not None} for message in messages]
        given_tools = list(tools) if tools or name == "tool_use" else None
        defaults = {"documents": None, "add_generation_prompt": True, **self.special_tokens}
        try:
            return self.templates[name].render({**defaults, **variables}, messages=messages, tools=given_tools)
        except Exception as error:  # a template can raise anything
            raise RequestError(f"the model's chat template rejects these messages: {error}") from error


def _sources(folder: Path, tokenizer_config: Json) -> dict[str, str]:
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    if found := {name: path.read_text(encoding="utf-8") for name, path in files.items() if path.exists()}:
        return found
    stored = tokenizer_config.get("chat_template") or ""
    if isinstance(stored, str):
        return {"default": stored}
    return {entry["name"]: entry["template"] for entry in stored if entry["name"] in files}
