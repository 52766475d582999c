"""Whatever stands in a field, the answer is a 200 or a 400."""

import copy
import json
import random

import pytest

from tests.server.serving import CHAT, HELLO, raw

ODD = [None, True, -1, 0, 1.5, 10**30, float("nan"), "", "auto", "\ud800", [], [[]], [None], ["a"], {}, {"type": []}]
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "required": []}, "strict": True}
FORM = {"name": "x", "description": "d", "schema": {"type": "boolean"}}
COMMON = {"max_tokens": 60, "seed": 1, "top_k": 3, "stop": ["a"], "logit_bias": {"1": 9}, "stream": False}
COMMON |= {"stream_options": {"include_usage": True}, "chat_template_kwargs": {"a": 1}, "thinking_token_budget": 4}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
BODIES = {
    CHAT: {
        "messages": [
            {"role": "user", "name": "a", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "content": "a", "reasoning": "a", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "a"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": FORM},
        **{"n": 1, "reasoning_effort": "low", "logprobs": True, "top_logprobs": 1, "parallel_tool_calls": True},
    },
    "/v1/responses": {
        "input": [
            *HELLO,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "a"},
        ],
        "tools": [{"type": "function"} | FUNCTION],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema"} | FORM},
        **{"instructions": "a", "reasoning": {"effort": "low"}, "include": ["a"]},
    },
    "/v1/completions": {"prompt": [[0, 5]], "structured_outputs": {"choice": ["a"]}, "logprobs": 1, "n": 1},
}


def places(value):
    """Each member and item at any depth, as its container and its key."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.heavy
def test_an_odd_value_in_any_place(client, path):
    rng, body = random.Random(0), copy.deepcopy(BODIES[path] | COMMON)
    if "prompt" in body:
        del body["chat_template_kwargs"]
    assert raw(client, "POST", path, json.dumps(body))[0] == 200
    for container, key in list(places(body)):
        usual = container[key]
        for container[key] in rng.sample(ODD, 2):
            if body["stream"] is not True:
                status, reply, _ = raw(client, "POST", path, json.dumps(body))
                assert status in (200, 400), (key, container[key], reply)
        container[key] = usual


def test_a_completion_lists_its_own_token_at_an_offset_after_the_prompt(client):
    options = {"model": "any", "prompt": "Hello", "max_tokens": 5, "logprobs": 1}
    logprobs = client.completions.create(**options, extra_body={"guided_regex": "[0-9]{5}"}).choices[0].logprobs
    assert all(token in top for token, top in zip(logprobs.tokens, logprobs.top_logprobs, strict=True))
    assert logprobs.text_offset[0] == len("Hello")
