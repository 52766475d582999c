"""`/v1/responses`, with the official client."""

import json

import openai
import pytest
from openai.types.responses import Response

from tests.server.serving import HELLO, Wrapper, create, raw


def respond(client, **options):
    return client.responses.create(**{"model": "any", "input": "hello"} | options)


def test_a_response_equals_a_chat(client):
    options = {"temperature": 1, "top_p": 0.9, "extra_body": {"seed": 3}}
    messages = [{"role": "system", "content": "Be brief."}, *HELLO, {"role": "assistant", "content": "hi"}, *HELLO]
    chat = create(client, messages=messages, max_tokens=20, logprobs=True, top_logprobs=1, **options)
    said = {"type": "message", "id": "a", "role": "assistant", "content": [{"type": "output_text", "text": "hi"}]}
    items = [{"role": "user", "content": [{"type": "input_text", "text": "hello"}]}, said, *HELLO]
    response = respond(client, input=items, instructions="Be brief.", max_output_tokens=20, top_logprobs=1, **options)
    assert response.output_text == chat.choices[0].message.content
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 20)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    ours, theirs = response.output[0].content[0].logprobs, chat.choices[0].logprobs.content
    assert [entry.bytes for entry in ours] == [entry.bytes for entry in theirs]


def test_events(client):
    events = list(respond(client, stream=True, extra_body={"guided_choice": ["xyz"]}))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    opening = ["created", "in_progress", "output_item.added", "content_part.added"]
    closing = ["output_text.done", "content_part.done", "output_item.done", "completed"]
    names = [event.type.removeprefix("response.") for event in events]
    assert names == opening + ["output_text.delta"] * len(deltas) + closing
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(deltas) == events[-1].response.output_text == "xyz"
    assert events[-1].response.output == [events[-2].item]


def test_an_empty_answer_is_a_message(client):
    assert [item.content[0].text for item in respond(client, extra_body={"guided_regex": ""}).output] == [""]


def test_parse(client):
    options = {"model": "any", "input": "hello", "text_format": Wrapper, "max_output_tokens": 600}
    parsed = client.responses.parse(**options).output_parsed
    with client.responses.stream(**options) as stream:
        assert isinstance(parsed, Wrapper) and stream.get_final_response().output_parsed == parsed


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image.*mlx-vlm"),
        ({"input": []}, "input"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "n is"),
        ({"text": {"format": {"type": "json_schema", "json_schema": {}}}}, "text.format.json_schema"),
        ({"text": {"format": {"type": "json_object", "schema": {}}}}, "text.format.schema"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_what_is_not_supported_gets_a_400_that_names_it(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        respond(client, extra_body=fields)


def test_client_metadata_is_ignored_and_a_reference_is_explained(client):
    assert client.responses.create(model="any", input="Hi.", extra_body={"client_metadata": {"app": "x"}}).output
    with pytest.raises(openai.BadRequestError, match="store: false"):
        client.responses.create(model="any", input=[{"type": "item_reference", "id": "msg_1"}])


def test_a_response_has_all_that_the_spec_requires_and_takes_values_that_change_nothing(client):
    tool = {"type": "function", "name": "f", "defer_loading": False, "allowed_callers": ["direct"]}
    body = {"input": "Hi.", "tools": [tool], "reasoning": {"context": "auto", "mode": "standard"}}
    status, response, _ = raw(client, "POST", "/v1/responses", json.dumps(body | {"max_tool_calls": 3}))
    required = {"id", "object", "created_at", "error", "incomplete_details", "instructions", "model", "tools", "output"}
    required |= {"parallel_tool_calls", "metadata", "tool_choice", "temperature", "top_p"}
    assert status == 200 and required <= response.keys() and {"strict", "parameters"} <= response["tools"][0].keys()
    Response.model_validate(response)
