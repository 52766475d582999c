"""Getting a whole conversation through a template that would refuse some of it, or drop it without a word.

Each text is swapped for a numbered mark, and the template is tried. While it raises or a mark goes missing, the
conversation is rewritten a little more. A conversation that passes as it is keeps its tokens exactly.
"""

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from minigen.chat.formats import DEFAULT_CALLS, CallFormat
from minigen.chat.schemas import with_note
from minigen.chat.template import ChatTemplate
from minigen.core.errors import RequestError
from minigen.core.load import Json

MARK = "7391804{}0468"  # digits survive a template's filters and JSON's escapes
ANY_MARK = re.compile(MARK.format(r"\d{6}"))
TOOLS_NOTE = """You may call one or more of these functions to help with the user's request:
{functions}

To call a function, write its name and arguments as JSON, in this form:
{example}"""

Rewrite = Callable[[list[Json]], list[Json]]


def render_whole(template: ChatTemplate, messages: list[Json], tools: Sequence[Json], variables: Json) -> str:
    marked, owners = _marked(messages)
    # The least change comes first: the last of these rewrites is the first to be tried.
    rewrites: list[Rewrite] = [calls_as_text, _taking_turns, _one_call_a_turn, _only_two_roles, _short_ids]
    problem = None
    for flags in itertools.product([False, True], repeat=len(rewrites)):
        chosen = list(itertools.compress(rewrites, flags))
        try:
            missing = owners.keys() - ANY_MARK.findall(template.render(_apply(chosen, marked), tools, variables))
        except RequestError as error:
            problem = problem or error
            continue
        if not missing:
            return template.render(_apply(chosen, messages), tools, variables)
        problem = problem or RequestError(f"the model's chat template leaves out message {owners[min(missing)]}")
    assert problem
    raise problem


def with_tools_described(messages: list[Json], tools: Sequence[Json], form: CallFormat) -> list[Json]:
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = form.written(("<name>", "<arguments object>"))
    return with_note(messages, TOOLS_NOTE.format(functions=functions, example=example))


def calls_as_text(messages: list[Json], form: CallFormat = DEFAULT_CALLS) -> list[Json]:
    """Calls as the assistant's text, and their results as the user's."""
    rewritten: list[Json] = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            rewritten.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [(each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in functions]
            parts = [message["content"], form.written(*calls) if calls else ""]
            rewritten.append(message | {"content": "\n".join(filter(None, parts)), "tool_calls": None})
    return rewritten


def _apply(chosen: list[Rewrite], messages: list[Json]) -> list[Json]:
    for rewrite in (_short_ids, _one_call_a_turn, calls_as_text, _only_two_roles, _taking_turns):
        messages = rewrite(messages) if rewrite in chosen else messages
    return messages


def _marked(messages: list[Json]) -> tuple[list[Json], dict[str, int]]:
    """The same conversation with a mark for each text and call, and the message that each mark belongs to."""
    owners: dict[str, int] = {}

    def mark(index: int) -> str:
        text = MARK.format(f"{len(owners):06}")
        owners[text] = index
        return text

    marked = []
    for index, message in enumerate(messages):
        calls = [
            call | {"function": {"name": mark(index), "arguments": {"value": mark(index)}}}
            for call in message.get("tool_calls") or ()
        ]
        marked.append(message | {"content": message["content"] and mark(index), "tool_calls": calls or None})
    return marked, owners


def _short_ids(messages: list[Json]) -> list[Json]:
    """Mistral's templates take only ids of nine letters or digits."""

    def short(name: Any) -> str:
        return hashlib.sha256(str(name or "").encode(errors="replace")).hexdigest()[:9]

    rewritten = []
    for message in messages:
        calls = [call | {"id": short(call["id"])} for call in message.get("tool_calls") or ()]
        answered = short(message.get("tool_call_id")) if message["role"] == "tool" else None
        rewritten.append(message | {"tool_calls": calls or None, "tool_call_id": answered})
    return rewritten


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Llama's template takes one call a message, and drops any text beside it. Each result follows its own call."""
    rewritten: list[Json] = []
    unanswered: list[Json] = []
    for message in messages:
        if message["role"] == "tool" and unanswered:
            ids = [turn["tool_calls"][0]["id"] for turn in unanswered]
            index = ids.index(message["tool_call_id"]) if message.get("tool_call_id") in ids else 0
            rewritten += unanswered.pop(index), message
            continue
        rewritten += unanswered
        calls = message.get("tool_calls") or ()
        unanswered = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
        if message["content"] or not calls:
            rewritten.append(message | {"tool_calls": None})
    return rewritten + unanswered


def _only_two_roles(messages: list[Json]) -> list[Json]:
    """The system's words, and those of any role that templates do not know, become the user's."""
    known = ("assistant", "tool")
    return _merged([message if message["role"] in known else message | {"role": "user"} for message in messages])


def _taking_turns(messages: list[Json]) -> list[Json]:
    """No empty turns, no two in a row from one side, and the user speaks first."""
    spoken = (
        message for message in messages if message["content"] or message.get("tool_calls") or message["role"] == "tool"
    )
    turns = _merged(list(spoken))
    first = 1 if turns and turns[0]["role"] == "system" else 0
    if first == len(turns) or turns[first]["role"] != "user":
        turns.insert(first, {"role": "user", "content": ""})
    return turns


def _merged(messages: list[Json]) -> list[Json]:
    merged: list[Json] = []
    for message in messages:
        if merged and merged[-1]["role"] == message["role"] != "tool" and not merged[-1].get("tool_calls"):
            message = message | {"content": "\n\n".join(filter(None, [merged.pop()["content"], message["content"]]))}
        merged.append(message)
    return merged
