"""`/v1/responses`. It keeps no state, so each call brings the whole conversation.

An answer is a list of items: a thought, a message, calls. A stream opens each item, fills it and closes it. Its last
event holds the whole response, which is also the reply of a call that does not stream.
"""

import itertools
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from minigen.core.load import Json
from minigen.engine.request import CallPiece, Request, Result, Update
from minigen.server import fields as shared
from minigen.server.fields import BadField, Fields
from minigen.server.route import News, Route

ECHOED = ["instructions", "metadata", "reasoning", "text", "tool_choice"]
TEXT_PARTS = ["input_text", "output_text", "reasoning_text", "summary_text", "text"]
LOGPROBS = "message.output_text.logprobs"
# For each type of item, how its ids and the names of its events start.
PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
EVENTS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


@dataclass
class OutputItem:
    kind: str
    index: int
    call: CallPiece | None
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    status: str = "in_progress"
    serial: str = field(default_factory=lambda: uuid.uuid4().hex)

    def takes(self, kind: str, call: CallPiece | None) -> bool:
        return kind == self.kind and (call and call.index) == (self.call and self.call.index)

    def place(self) -> Json:
        place = {"item_id": f"{PREFIXES[self.kind]}_{self.serial}", "output_index": self.index}
        return place if self.call else place | {"content_index": 0}

    def part(self) -> Json:
        part = {"type": EVENTS[self.kind], "text": "".join(self.pieces)}
        return part | {"annotations": [], "logprobs": list(self.logprobs)} if self.kind == "message" else part

    def whole(self) -> Json:
        head = {"id": self.place()["item_id"], "type": self.kind, "status": self.status}
        if self.call:
            return head | {"call_id": self.call.id, "name": self.call.name, "arguments": "".join(self.pieces)}
        content = [] if self.status == "in_progress" else [self.part()]
        if self.kind == "message":
            return head | {"role": "assistant", "content": content}
        return head | {"summary": [], "content": content}


class Responses(Route):
    def read(self, fields: Fields, options: Json) -> list[Request]:
        self.items: list[OutputItem] = []
        self.numbers = itertools.count()
        self.echo: Json = {"tool_choice": "auto", "instructions": None, "metadata": {}}
        self.echo |= {name: fields.left[name] for name in ECHOED if name in fields.left}
        for name in fields.left.keys() & {"previous_response_id", "conversation"}:
            raise BadField(
                name, "is not supported, as this server keeps no state; send the whole conversation as input"
            )
        messages = _messages(fields)
        tools = fields.each("tools")
        self.echo["tools"] = [{"strict": True, "parameters": None} | tool.left for tool in tools]  # all are enforced
        for tool in tools:
            tool.one_of("type", ["function"])
        choice = fields.take("tool_choice", default="auto")
        if isinstance(choice, dict):
            named = Fields(choice, "tool_choice")
            choice = {"type": named.one_of("type", ["function"]), "function": {"name": named.need("name", str)}}
        text, reasoning = fields.inner("text"), fields.inner("reasoning")
        form = text.inner("format")
        implied = shared.constraint_options(fields, form, form) | shared.tool_options(fields, tools, choice)
        implied |= shared.effort_options(reasoning, "effort", options["max_tokens"])
        # Whatever else `include` can name comes from hosted tools or hidden thoughts, and there are none.
        wanted = LOGPROBS in fields.take("include", list, []) or bool(fields.left.get("top_logprobs"))
        implied["logprobs"] = shared.logprobs_option(fields, wanted)
        text.refuse_rest()
        reasoning.refuse_rest("summary", "generate_summary")  # the thought itself is sent
        return [Request(messages, **implied | options)]

    def reply(self, news: News) -> Json:
        for event in self.events(news):
            last = event
        return last["response"]

    def events(self, news: News) -> Iterator[Json]:
        yield self.event("created", response=self.response("in_progress"))
        yield self.event("in_progress", response=self.response("in_progress"))
        logprobs: list[Json] = []  # those that no text has carried yet
        for _, update in news:
            if isinstance(update, Result):
                yield from self.finish(update, logprobs)
                return
            logprobs += self.logprobs(update.logprobs)
            for kind, call, text in self.pieces(update):
                if not self.items or not self.items[-1].takes(kind, call):
                    yield from self.close_item("completed")
                    yield from self.open_item(kind, call)
                item = self.items[-1]
                carried = {"logprobs": logprobs} if kind == "message" else {}
                item.pieces.append(text)
                item.logprobs += logprobs
                logprobs = []
                yield self.event(f"{EVENTS[kind]}.delta", **item.place(), delta=text, **carried)

    def pieces(self, update: Update) -> list[tuple[str, CallPiece | None, str]]:
        """What goes on with the open item comes first, as a closed one cannot be opened again."""
        texts = {"reasoning": update.reasoning, "message": update.text}
        found: list[tuple[str, CallPiece | None, str]] = [(kind, None, text) for kind, text in texts.items() if text]
        found += [("function_call", call, call.arguments) for call in update.calls]
        return sorted(found, key=lambda piece: not (self.items and self.items[-1].takes(*piece[:2])))

    def open_item(self, kind: str, call: CallPiece | None) -> Iterator[Json]:
        item = OutputItem(kind, len(self.items), call)
        self.items.append(item)
        yield self.event("output_item.added", output_index=item.index, item=item.whole())
        if not call:
            yield self.event("content_part.added", **item.place(), part=item.part())

    def close_item(self, status: str) -> Iterator[Json]:
        if not self.items:
            return
        item = self.items[-1]
        item.status, text = status, "".join(item.pieces)
        if item.call:
            yield self.event(f"{EVENTS[item.kind]}.done", **item.place(), name=item.call.name, arguments=text)
        else:
            yield self.event(f"{EVENTS[item.kind]}.done", **item.place(), text=text, logprobs=item.logprobs)
            yield self.event("content_part.done", **item.place(), part=item.part())
        yield self.event("output_item.done", output_index=item.index, item=item.whole())

    def finish(self, result: Result, logprobs: list[Json]) -> Iterator[Json]:
        if all(item.kind == "reasoning" for item in self.items):  # clients expect a message, even an empty one
            yield from self.close_item("completed")
            yield from self.open_item("message", None)
        self.items[-1].logprobs += logprobs
        status = "incomplete" if result.finish_reason == "length" else "completed"
        yield from self.close_item(status)
        usage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(result.tokens),
            "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
            "total_tokens": result.prompt_tokens + len(result.tokens),
        }
        ending = {"usage": usage, "minigen_finish_reason": result.finish_reason}
        yield self.event(status, response=self.response(status) | ending)

    def response(self, status: str) -> Json:
        [request] = self.requests
        return self.echo | {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [item.whole() for item in self.items],
            "parallel_tool_calls": request.parallel_tool_calls,
            "max_output_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
        }

    def event(self, name: str, /, **members: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self.numbers)} | members

    def failure(self, error: Json) -> Json:
        """The event's own members are flat, but the official client raises only on a member named `error`."""
        return error["error"] | error | {"type": "error", "sequence_number": next(self.numbers)}


def _messages(fields: Fields) -> list[Json]:
    """A thought, a message and calls that follow one another are one turn of the assistant."""
    instructions, given = fields.take("instructions", str), fields.need("input")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    fields.left["input"] = [{"role": "user", "content": given}] if isinstance(given, str) else given

    def turn(*unless: str) -> Json:
        """The assistant's last turn, or a new one if that already has one of these members."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, unless)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in fields.each("input"):
        if item.left.get("type") == "item_reference" or item.left.keys() == {"id"}:
            raise BadField(item.path, "is an item_reference, but this server stores no items; set store: false")
        match item.one_of("type", ["message", "reasoning", "function_call", "function_call_output"], "message"):
            case "message":
                role = item.one_of("role", ["system", "developer", "user", "assistant"])
                content = shared.text_of(item, "content", TEXT_PARTS)
                if role == "assistant":
                    turn("content")["content"] = content
                else:
                    messages.append({"role": role, "content": content})
            case "reasoning":
                thought = shared.text_of(item, "content", TEXT_PARTS) or shared.text_of(item, "summary", TEXT_PARTS)
                if thought:
                    turn("reasoning", "content", "tool_calls")["reasoning"] = thought
            case "function_call":
                function = {"name": item.need("name", str), "arguments": item.take("arguments")}
                call = {"id": item.need("call_id", str), "type": "function", "function": function}
                turn().setdefault("tool_calls", []).append(call)
            case "function_call_output":
                output = shared.text_of(item, "output", TEXT_PARTS)
                messages.append({"role": "tool", "tool_call_id": item.need("call_id", str), "content": output})
    return messages
