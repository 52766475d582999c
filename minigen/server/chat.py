"""`/v1/chat/completions`."""

from minigen.core.load import Json
from minigen.engine.request import CallPiece, Request, Update
from minigen.server import fields as shared
from minigen.server.fields import BadField, Fields
from minigen.server.route import Choices

ROLES = ["system", "developer", "user", "assistant", "tool"]


class Chat(Choices):
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def read(self, fields: Fields, options: Json) -> list[Request]:
        # Clients join every string that a stream repeats, so a role and a call's name are sent only once.
        self.roles_sent: set[int] = set()
        self.calls_sent: set[tuple[int, int]] = set()
        if not (messages := [_message(message) for message in fields.each("messages")]):
            raise BadField("messages", "is missing or empty")
        opens_turn = not options.get("continue_final_message")
        if fields.take("add_generation_prompt", bool, opens_turn) != opens_turn:
            raise BadField("add_generation_prompt", "must be the opposite of continue_final_message")
        tools = fields.each("tools")
        for tool in tools:
            tool.one_of("type", ["function"])
        functions = [tool.inner("function") for tool in tools]
        form = fields.inner("response_format")
        implied = shared.constraint_options(fields, form, form.inner("json_schema"))
        implied |= shared.tool_options(fields, functions, fields.take("tool_choice", default="auto"))
        implied |= shared.effort_options(fields, "reasoning_effort", options["max_tokens"])
        implied["logprobs"] = shared.logprobs_option(fields, fields.take("logprobs", bool, False))
        return self.repeated([Request(messages, **implied | options)], fields)

    def choice(self, index: int, update: Update) -> Json:
        message: Json = {} if index in self.roles_sent else {"role": "assistant", "content": "", "refusal": None}
        self.roles_sent.add(index)
        if update.text:
            message["content"] = update.text
        elif "content" in message and (self.requests[index].tools if self.streamed else update.calls):
            message["content"] = None
        if update.reasoning:
            message["reasoning"] = message["reasoning_content"] = update.reasoning
        if update.calls:
            message["tool_calls"] = [self.call(index, piece) for piece in update.calls]
        logprobs = None
        if update.logprobs or (self.requests[index].logprobs is not None and not self.streamed):
            logprobs = {"content": self.logprobs(update.logprobs), "refusal": None}
        key = "delta" if self.streamed else "message"
        return {"index": index, key: message, "logprobs": logprobs, "finish_reason": None}

    def call(self, index: int, piece: CallPiece) -> Json:
        place = {"index": piece.index} if self.streamed else {}
        if (index, piece.index) in self.calls_sent:
            return place | {"function": {"arguments": piece.arguments}}
        self.calls_sent.add((index, piece.index))
        function = {"name": piece.name, "arguments": piece.arguments}
        return place | {"id": piece.id, "type": "function", "function": function}


def _message(message: Fields) -> Json:
    """The other members, such as past calls and thoughts, are already as a `Request` takes them."""
    role, content = message.one_of("role", ROLES), shared.text_of(message, "content", ["text"])
    return {"role": role, "content": content} | message.left
