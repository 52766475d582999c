"""Thoughts and calls on the wire. The model follows a script, under a template of our own."""

import json

import openai
import pytest
import tiny

from tests.scripted import scripted
from tests.server.serving import HELLO, Wrapper, create, serving

TEMPLATE = """\
{% if tools %}tools: {{ tools | tojson }}
{% endif %}
{% for message in messages %}
{{ message.role }}:{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}
<call>{{ call.function.name }}={{ call.function.arguments | tojson }}</call>
{%- endfor %};
{% endfor %}
{% if add_generation_prompt %}assistant:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [{"name": "weather", "parameters": PARAMETERS}, {"name": "time", "parameters": {"required": None}}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT_TOOLS = [{"type": "function"} | function for function in FUNCTIONS]
THOUGHT, CALLS = "Let me see.", '<call>weather={"city": "Tromsø"}</call><call>time={}</call>'
EXPECTED = [("weather", {"city": "Tromsø"}), ("time", {})]


def script(text):
    """It thinks if it may and makes both calls. It answers once the prompt holds that turn and both results."""
    prompt, _, written = text.decode(errors="surrogateescape").rpartition("assistant:")
    history = f"assistant:<think>{THOUGHT}</think>Wait.{CALLS};\ntool:cold;\ntool:noon;"
    answers = ["Cold."] if history in prompt else [f"Wait.{CALLS}", CALLS]
    drafts = [f"<think>{thought}</think>{answer}".encode() for thought in (THOUGHT, "") for answer in answers]
    written = written.encode(errors="surrogateescape")
    return [draft[len(written) :] for draft in drafts if draft.startswith(written)][:2] + [b"", b"}", b'"']


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("thinker"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def client(thinker):
    with serving(scripted(thinker, script)) as client:
        yield client


def chat(client, streamed, **options):
    """The choice, which the client puts together if it was streamed."""
    if not streamed:
        return create(client, **options).choices[0]
    with client.chat.completions.stream(**{"model": "any", "messages": HELLO} | options) as stream:
        return stream.get_final_completion().choices[0]


def calls_in(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_conversation_with_tools_as_a_chat(client, streamed):
    first = chat(client, streamed, tools=TOOLS, stop=["Tromsø"])
    message = first.message
    assert (first.finish_reason, message.content, calls_in(first)) == ("tool_calls", "Wait.", EXPECTED)
    assert message.reasoning == message.reasoning_content == THOUGHT
    ids = [call.id for call in message.tool_calls]
    results = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in zip(ids, ["cold", "noon"])]
    second = chat(client, streamed, tools=TOOLS, messages=[*HELLO, message, *results])
    assert (second.finish_reason, second.message.content, calls_in(second), len(set(ids))) == ("stop", "Cold.", [], 2)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_conversation_with_tools_as_responses(client, streamed):
    def respond(items):
        if not streamed:
            return client.responses.create(model="any", input=items, tools=FLAT_TOOLS)
        with client.responses.stream(model="any", input=items, tools=FLAT_TOOLS) as stream:
            borders = [event.output_index for event in stream if event.type.startswith("response.output_item.")]
            assert borders == sorted(borders)  # an item is closed before the next is opened
            return stream.get_final_response()

    first = respond(HELLO)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == (THOUGHT, "Wait.", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == EXPECTED
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    outputs = zip(calls, ["cold", [{"type": "input_text", "text": "noon"}]])
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": text} for call, text in outputs]
    assert respond([*HELLO, *first.output, *results]).output_text == "Cold."


def test_a_stream_sends_thought_and_arguments_in_pieces(client):
    deltas = [chunk.choices[0].delta for chunk in create(client, tools=TOOLS, stream=True)]
    pieces = [call for delta in deltas for call in delta.tool_calls or () if call.index == 0]
    assert len(pieces) > 2 and [bool(piece.id or piece.function.name) for piece in pieces].count(True) == 1
    assert len([delta for delta in deltas if getattr(delta, "reasoning", None)]) > 2
    assert [delta.role for delta in deltas if delta.role] == ["assistant"]


@pytest.mark.parametrize(
    ("choice", "parallel", "count"),
    [
        ("auto", None, 2),
        ("auto", False, 1),
        ("required", None, 1),
        ("required", True, 2),
        ({"type": "function", "function": {"name": "weather"}}, True, 1),
        ("none", None, 0),
    ],
)
def test_how_many_calls(client, choice, parallel, count):
    assert (
        calls_in(chat(client, False, tools=TOOLS, tool_choice=choice, parallel_tool_calls=parallel)) == EXPECTED[:count]
    )
    flat = choice if isinstance(choice, str) else {"type": "function", "name": "weather"}
    options = {"tools": FLAT_TOOLS, "tool_choice": flat, "parallel_tool_calls": parallel}
    output = client.responses.create(model="any", input="hello", **options).output
    assert [item.type for item in output].count("function_call") == count


def test_a_call_that_the_budget_shaped_is_valid_and_says_so(client):
    choice = chat(client, False, tools=TOOLS[:1], tool_choice="required", max_tokens=34, reasoning_effort="none")
    [(_, arguments)] = calls_in(choice)
    assert choice.finish_reason == "length" and isinstance(arguments["city"], str)


def test_the_names_for_thinking(client):
    def thought(**fields):
        return getattr(chat(client, False, extra_body={"guided_choice": ["b"]} | fields).message, "reasoning", "")

    assert thought() == thought(reasoning_effort="high") == thought(thinking_token_budget=-1) == THOUGHT
    assert thought(reasoning_effort="none") == thought(chat_template_kwargs={"enable_thinking": False}) == ""
    for short in (thought(thinking_token_budget=10), thought(reasoning_effort="minimal", max_tokens=100)):
        assert THOUGHT.startswith(short) and 0 < len(short) < len(THOUGHT)
    response = client.responses.create(model="any", input="hello", reasoning={"effort": "none", "summary": "auto"})
    assert [item.type for item in response.output] == ["message"]


@pytest.mark.parametrize("arguments", ["", None, {}, "{}"])
def test_past_calls_as_clients_send_them(client, arguments):
    calls = [{"name": "weather", "arguments": {"city": "Tromsø"}}, {"name": "time", "arguments": arguments}]
    past = {"role": "assistant", "content": "Wait.", "reasoning": THOUGHT}
    past["tool_calls"] = [{"id": "toolu_01-A", "type": "function", "function": call} for call in calls]
    results = [{"role": "tool", "tool_call_id": "toolu_01-A", "content": text} for text in ("cold", "noon")]
    assert chat(client, False, tools=TOOLS, messages=[*HELLO, past, *results]).message.content == "Cold."


def test_continue_final_message(client):
    messages = [*HELLO, {"role": "assistant", "content": "<think></think>Wa"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert chat(client, False, messages=messages, stop=".", extra_body=fields).message.content == "it"


def test_parse_gives_a_tools_arguments(engine):
    tools = [openai.pydantic_function_tool(Wrapper), openai.pydantic_function_tool(Wrapper, name="Other")]
    options = {"model": "any", "messages": HELLO, "tools": tools, "tool_choice": "required", "max_tokens": 600}
    with serving(engine) as client:
        [call] = client.chat.completions.parse(**options).choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Wrapper)
