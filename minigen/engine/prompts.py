"""From a request to what the model reads, and to the stages that its answer may have."""

import json
from typing import Any, NamedTuple

from minigen.chat import schemas
from minigen.chat.fallbacks import calls_as_text, render_whole, with_tools_described
from minigen.chat.formats import ChatFormat
from minigen.chat.messages import arguments_schema, offered_tools, with_system
from minigen.chat.stages import Stages, Thought, ToolTerms, is_a_thought
from minigen.chat.tokenizer import Tokenizer
from minigen.constraint import JsonSchema
from minigen.constraint.recent import from_json
from minigen.core.errors import ConstraintError, RequestError
from minigen.core.load import Json
from minigen.core.terms import derive_all
from minigen.core.vocabulary import Vocabulary
from minigen.engine.request import Request
from minigen.schema import classes

CONTINUE_HERE = "5208736149052"
NEED_A_TEMPLATE = ["system", "tools", "template_options", "continue_final_message"]


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    starts_text: bool = False  # whether the answer is a text of its own, rather than the rest of one
    thought: Thought = "raw"


class AnswerFormat(NamedTuple):
    """How an answer will be written."""

    stages: Stages | None  # None for plain free text, which needs no guide
    vocabulary: Vocabulary
    opening: str = ""  # the start of the text that the prompt has written: the marker of a thought that stays in it
    has_unique: bool = False  # whether any array must have unique items


class Prompter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.chat_format = tokenizer, ChatFormat(tokenizer)

    def encode(self, request: Request) -> EncodedPrompt:
        prompt: Any = request.prompt
        if isinstance(prompt, str) and self.tokenizer.template.exists and not request.raw:
            return self._encode_chat(request, [{"role": "user", "content": prompt}])
        if isinstance(prompt[0], dict):
            return self._encode_chat(request, list(prompt))
        return self._encode_raw(request, prompt)

    def _format_for(self, request: Request) -> ChatFormat:
        return self.chat_format.when_asked_to_think if request.thinking or request.thinking_tokens else self.chat_format

    def _encode_raw(self, request: Request, prompt: Any) -> EncodedPrompt:
        for name in NEED_A_TEMPLATE:
            if getattr(request, name):
                raise RequestError(f"{name} needs a chat template, but this prompt is continued as it is")
        if request.show_schema and isinstance(request.constraint, JsonSchema):
            if not isinstance(prompt, str):
                raise RequestError("show_schema needs a prompt of text or messages, not token ids")
            prompt = f"{schemas.described(request.constraint)}\n\n{prompt}"
        tokens = self.tokenizer.encode_text(prompt) if isinstance(prompt, str) else list(prompt)
        if not _asks_about_thinking(request):
            return EncodedPrompt(tokens)
        chat_format = self._format_for(request)
        pieces = chat_format.vocabulary.tokens
        end = b"".join(pieces[token] for token in tokens[-32:] if 0 <= token < len(pieces)).rstrip()
        if chat_format.thought and end.endswith(chat_format.encoded(chat_format.thought[0])):
            return EncodedPrompt(tokens, thought="open")
        return EncodedPrompt(tokens, thought="optional" if chat_format.thought and _may_think(request) else "none")

    def answer_format(self, request: Request, encoded: EncodedPrompt) -> AnswerFormat:
        chat_format, vocabulary, thought = self._format_for(request), self.tokenizer.vocabulary, encoded.thought
        opener = chat_format.thought[0] if thought == "open" and not request.continue_final_message else ""
        if not (request.constraint or request.tools or _asks_about_thinking(request)):
            is_shown = opener not in self.tokenizer.controls or vocabulary.tokens[self.tokenizer.controls[opener]]
            return AnswerFormat(None, vocabulary, opening=f"{opener}\n" if opener and is_shown else "")

        tools = {tool["function"]["name"]: _arguments(tool) for tool in _offered(request)}
        is_named = not isinstance(request.tool_choice, str)
        calls = ToolTerms(
            {name: schema._term for name, schema in tools.items()},
            required=is_named or request.tool_choice == "required",
            several=request.parallel_tool_calls and not is_named,
        )
        answer, opening = request.constraint._term if request.constraint else None, ""
        if answer and thought != "raw" and not tools and is_a_thought(answer, chat_format):
            answer, opening = derive_all(answer, opener.encode()), opener
            vocabulary, thought = chat_format.literal_vocabulary, "raw"
        elif thought != "raw":
            vocabulary = chat_format.vocabulary
        stages = Stages(chat_format, encoded.starts_text and vocabulary.strips_space, thought, answer, calls)
        has_unique = any(getattr(schema, "_has_unique", False) for schema in [request.constraint, *tools.values()])
        return AnswerFormat(stages, vocabulary, opening, has_unique)

    def _encode_chat(self, request: Request, messages: list[Json]) -> EncodedPrompt:
        messages = with_system(messages, request.system)
        tools, variables = classes.shown(_offered(request)), dict(request.template_options or {})
        if request.thinking is not None or request.thinking_tokens == 0:
            variables = dict.fromkeys(["enable_thinking", "thinking"], _may_think(request)) | variables
        if request.shows_schema_in_chat:
            messages = schemas.with_note(messages, schemas.described(request.constraint))
        if not request.special_tokens:
            messages = list(map(self._escaped, messages))
            tools, variables = self.tokenizer.escaped(tools), self.tokenizer.escaped(variables)
        if not self.chat_format.shows_calls:
            messages = calls_as_text(messages, self.chat_format.calls)
        if tools and not self.chat_format.shows_tools:
            messages, tools = with_tools_described(messages, tools, self.chat_format.calls), []
        if request.continue_final_message:
            return self._encode_continued(request, messages, tools, variables)

        text = render_whole(self.tokenizer.template, messages, tools, variables)
        thought: Thought = "none"
        if markers := self._format_for(request).thought:  # only the very end counts, as messages may hold them too
            opener, closer = markers
            if text.rstrip().endswith(opener):
                thought, text = ("open", text) if _may_think(request) else ("none", f"{text}\n{closer}\n\n")
            elif _may_think(request) and not text.rstrip().endswith(closer):
                thought = "optional"
        return EncodedPrompt(self.tokenizer.encode_chat(text), True, thought)

    def _encode_continued(
        self, request: Request, messages: list[Json], tools: list[Json], variables: Json
    ) -> EncodedPrompt:
        *earlier, last = messages
        if last["role"] != "assistant" or last.get("tool_calls"):
            raise RequestError("continue_final_message needs a last message of text from the assistant")
        template, content = self.tokenizer.template, last["content"]
        opener, closer = self._format_for(request).thought or ("", "")
        # Templates drop a turn's thought, or put their own before it.
        if opener and content.lstrip().startswith(opener):
            head = render_whole(template, earlier, tools, variables)
            text = (head.rstrip().removesuffix(opener) if head.rstrip().endswith(opener) else head) + content
        else:
            marked = [*earlier, last | {"content": content + CONTINUE_HERE}]
            whole = render_whole(template, marked, tools, variables | {"add_generation_prompt": False})
            text = whole[: whole.rfind(CONTINUE_HERE)]
        thought: Thought = "none"
        if content.rfind(opener) > content.rfind(closer):
            thought = "open" if content.rstrip().endswith(opener) else "continued"
        return EncodedPrompt(self.tokenizer.encode_chat(text), not content, thought)

    def _escaped(self, message: Json) -> Json:
        """An answer's text may hold the markers that are not special tokens, so the assistant's own keep theirs."""
        controls, pieces = self.tokenizer.controls, self.tokenizer.vocabulary.tokens
        own = [marker for marker in self.chat_format.symbols if pieces[controls[marker]]]
        content = self.tokenizer.escaped(message["content"], own if message["role"] == "assistant" else ())
        return self.tokenizer.escaped(message | {"content": ""}) | {"content": content}


def _offered(request: Request) -> list[Json]:
    return offered_tools(request.tools or (), request.tool_choice)  # type: ignore[arg-type]


def _arguments(tool: Json) -> Any:
    try:
        return from_json("arguments", json.dumps(arguments_schema(tool)))
    except ConstraintError as error:
        raise ConstraintError(f"the tool {tool['function']['name']!r} cannot be enforced: {error}") from None


def _asks_about_thinking(request: Request) -> bool:
    return request.thinking is not None or request.thinking_tokens is not None or bool(request.template_options)


def _may_think(request: Request) -> bool:
    return request.thinking is not False and request.thinking_tokens != 0
