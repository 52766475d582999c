"""`/v1/chat/completions` and `/v1/completions`, with the official client."""

import json
import re

import openai
import pytest
from openai.types import Completion

from tests.scripted import scripted, writes
from tests.server.serving import HELLO, Wrapper, create, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of `completions`


def test_create_equals_the_engine(client, engine):
    options = {"seed": 3, "top_p": 0.9, "max_tokens": 20, "frequency_penalty": 0.5, "stop": "zzz"}
    expected = engine.generate(HELLO, **options)
    reply = create(client, logprobs=True, top_logprobs=2, **options)
    assert reply.choices[0].message.content == expected.text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.prompt_tokens, len(expected.tokens))
    assert reply.usage.prompt_tokens_details.cached_tokens == expected.prompt_tokens - 1
    assert [len(entry.top_logprobs) for entry in reply.choices[0].logprobs.content] == [2] * len(expected.tokens)


def test_streaming_equals_create(client):
    options = {"seed": 3, "temperature": 1, "max_completion_tokens": 30, "logprobs": True}
    whole = create(client, **options)
    *chunks, last = create(client, stream=True, stream_options={"include_usage": True}, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    streamed = [entry.bytes for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert streamed == [entry.bytes for entry in whole.choices[0].logprobs.content]
    assert choices[-1].finish_reason == whole.choices[0].finish_reason
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_parse(client):
    options = {"model": "tiny", "messages": HELLO, "response_format": Wrapper, "max_tokens": 600}
    parsed = client.chat.completions.parse(**options).choices[0].message.parsed
    with client.chat.completions.stream(**options) as stream:
        assert isinstance(parsed, Wrapper) and stream.get_final_completion().choices[0].message.parsed == parsed


def test_other_constraints(client):
    def content(**options):
        return create(client, max_tokens=30, **options).choices[0].message.content

    assert isinstance(json.loads(content(response_format={"type": "json_object"})), dict)
    assert re.fullmatch("[0-9]{3}", content(extra_body={"guided_regex": r"\d{3}"}))
    assert content(extra_body={"structured_outputs": {"choice": ["red", "green"]}}) in ("red", "green")
    grammar = 'root ::= "(" root ")" | "x"'
    for fields in ({"grammar": grammar}, {"guided_grammar": grammar}, {"structured_outputs": {"grammar": grammar}}):
        opened, _, closed = content(extra_body=fields).partition("x")
        assert opened + closed == "(" * len(opened) + ")" * len(opened)


def test_message_forms(client):
    parts = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None},
    ]
    plain = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": ""}]
    first, second = (create(client, messages=messages + HELLO, max_tokens=9) for messages in (parts, plain))
    assert first.choices[0].message == second.choices[0].message


def test_a_call_with_a_cut_loop_is_a_call_that_says_so(folder):
    written = '<tool_call>\n{"name": "save", "arguments": {"rows": ["a"' + ',"a"' * 99
    tool = {"type": "function", "function": {"name": "save", "parameters": {"properties": {"rows": {"type": "array"}}}}}
    with serving(scripted(folder, writes(written, after="assistant:"))) as client:
        [cut] = create(client, tools=[tool], tool_choice="required", max_tokens=199).choices
    assert json.loads(cut.message.tool_calls[0].function.arguments)["rows"] == ["a"]
    assert (cut.finish_reason, cut.minigen_finish_reason) == ("tool_calls", "repetition")


def test_a_cut_loop_is_a_stop_and_a_budget_is_a_length(folder):
    engine = scripted(folder, writes('["a"' + ',"a"' * 99, after="assistant:"))
    schema = {"type": "json_schema", "json_schema": {"name": "list", "schema": {"type": "array"}}}
    with serving(engine) as client:
        cut, short = (create(client, response_format=schema, max_tokens=budget).choices[0] for budget in (199, 5))
    assert (cut.message.content, cut.finish_reason, cut.minigen_finish_reason) == ('["a"]', "stop", "repetition")
    assert short.finish_reason == "length" and json.loads(short.message.content)


def test_values_that_mean_not_set(client):
    unset = {"max_tokens": -1, "repetition_penalty": 0, "top_k": -1, "prompt_cache_options": {"mode": "implicit"}}
    unset |= {"tool_choice": "auto", "tools": [], "thinking_token_budget": -1, "stop": []}
    assert create(client, extra_body=unset).choices == create(client).choices
    sampled = [create(client, seed=-1, temperature=9, max_tokens=20, logit_bias={"1": -100}) for _ in range(2)]
    assert sampled[0].choices != sampled[1].choices


def test_n_gives_different_answers_and_reads_the_prompt_once(client, engine, monkeypatch):
    jobs, submit = [], engine.submit
    monkeypatch.setattr(engine, "submit", lambda request: jobs.append(submit(request)) or jobs[-1])
    messages = [{"role": "user", "content": "a long prompt " * 40}]
    options = {"messages": messages, "n": 3, "seed": 5, "temperature": 1, "max_tokens": 12}
    reply = create(client, **options)
    read = sum(job.result.prompt_tokens - job.result.cached_tokens for job in jobs)
    assert read < reply.usage.prompt_tokens + 3 and reply.usage.prompt_tokens == len(engine.tokenize(messages))
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 3 and texts[0] == create(client, **options | {"n": 1}).choices[0].message.content
    assert reply.usage.completion_tokens == sum(len(job.result.tokens) for job in jobs[:3])
    streamed = ["", "", ""]
    for [choice] in (chunk.choices for chunk in create(client, stream=True, **options)):
        streamed[choice.index] += choice.delta.content or ""
    assert streamed == texts


def test_the_model_sees_a_schema_that_has_descriptions(client, engine):
    def prompt_tokens(schema, wrapper=None, **fields):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema} | (wrapper or {})}
        return create(client, response_format=form, max_tokens=30, extra_body=fields).usage.prompt_tokens

    bare = len(engine.tokenize(HELLO))
    plain = {"properties": {"description": {"const": '"description": "'}}}
    described = {"properties": {"a": {"description": "A day."}}}
    assert prompt_tokens(plain) == prompt_tokens(described, show_schema=False) == bare
    assert prompt_tokens(described) > bare and prompt_tokens(plain, show_schema=True) > bare
    assert prompt_tokens(plain, {"description": "A day."}) > bare


def test_completions(client, engine):
    prompts = ["the first", "and another"]
    expected = [engine.generate(prompt, raw=True, max_tokens=9, logprobs=2) for prompt in prompts]
    options = {"model": "any", "max_tokens": 9, "logprobs": 2}
    reply = client.completions.create(prompt=prompts, n=2, **options)
    assert [choice.text for choice in reply.choices] == [result.text for result in expected for _ in range(2)]
    assert reply.usage.prompt_tokens == sum(result.prompt_tokens for result in expected)
    logprobs = reply.choices[0].logprobs
    assert logprobs.token_logprobs == pytest.approx([entry.logprob for entry in expected[0].logprobs], abs=1e-3)
    ids = engine.tokenize(prompts[0], raw=True)
    for prompt in (ids, [ids]):
        assert client.completions.create(prompt=prompt, **options).choices[0].text == expected[0].text
    # The client's type for a chunk demands a finish reason, which only the last can have.
    with client.completions.with_streaming_response.create(prompt=prompts[0], stream=True, **options) as response:
        chunks = [json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")]
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == expected[0].text and Completion.model_validate(chunks[-1])
    assert [offset for choice in choices for offset in choice["logprobs"]["text_offset"]] == logprobs.text_offset
    assert (
        client.completions.create(model="any", prompt="a", extra_body={"guided_choice": ["b"]}).choices[0].text == "b"
    )


@pytest.mark.parametrize("field", [{"echo": True}, {"suffix": "end"}, {"best_of": 3}, {"prompt": []}, {"prompt": [{}]}])
def test_what_completions_refuse(client, field):
    with pytest.raises(openai.BadRequestError, match=min(field)):
        client.completions.create(**{"model": "any", "prompt": "a"} | field)


TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 0}, "n times"),
        ({"n": 10**9}, "n times"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": "always"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, "custom"),
        ({"tools": [TOOL | {"function": {"name": "f", "schema": {}}}]}, "function.schema"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"verbosity": "low"}, "verbosity"),
        ({"reasoning_effort": "vast"}, "reasoning_effort"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"guided_grammar": "root ::= missing"}, "guided_grammar.*missing"),
        ({"structured_outputs": {"lark": "x"}}, "structured_outputs.lark"),
        ({"messages": [{"role": "user", "content": "a " * 3_500_000}]}, "context"),
        ({"guided_regex": "(", "stream": True}, "guided_regex.*column 1"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "cannot be combined"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format.*#/type",
        ),
        ({"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"required": []}}}, "json_schema.required"),
        (
            {"tools": [TOOL, TOOL | {"function": {"name": "g", "parameters": {"type": 1}}}], "tool_choice": "required"},
            r"\bg\b.*type",
        ),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content"),
        ({"messages": []}, "messages"),
        ({"messages": HELLO * 10_001}, "messages.*limit"),
        ({"temperature": "hot"}, "temperature"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
    ],
)
def test_what_is_not_supported_gets_a_400_that_names_it(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        create(client, extra_body=fields)
    assert caught.value.type == "invalid_request_error"
