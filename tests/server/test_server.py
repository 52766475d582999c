"""The server, over a loopback socket, with the official client."""

import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

import minigen
from minigen.server.http import MAX_BODY_BYTES, Server
from tests.scripted import scripted

HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"logit_bias": {"1": -100}, "max_tokens": 600}


class Verdict(BaseModel):
    label: Literal["yes", "no"]
    sure: bool


class Wrapper(BaseModel):
    verdict: Verdict


@contextlib.contextmanager
def serving(engine, max_queue=8):
    server = Server(engine, "tiny", ("127.0.0.1", 0), "secret", max_queue, 200)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{server.server_port}/v1", api_key="secret", max_retries=0
        ) as client:
            yield client
    finally:
        server.stop()


@pytest.fixture
def client(engine):
    with serving(engine) as client:
        yield client


def create(client, **options):
    return client.chat.completions.create(**{"model": "tiny", "messages": HELLO} | options)


def raw(client, method, path, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port)) as connection:
        connection.request(method, path, body, {"Authorization": "Bearer secret"})
        response = connection.getresponse()
        return response.status, json.load(response)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def slow_down(engine):
    """Until the event that this returns is set."""
    step, hurry = engine._batch.step, threading.Event()
    engine._batch.step = lambda: (hurry.wait(0.05), step())
    return hurry


def test_create_equals_the_engine(client, engine):
    options = {"seed": 3, "top_p": 0.9, "max_tokens": 20, "frequency_penalty": 0.5, "stop": "zzz"}
    expected = engine.generate(HELLO, **options)
    reply = create(client, logprobs=True, top_logprobs=2, **options)
    assert reply.choices[0].message.content == expected.text
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.prompt_tokens, len(expected.tokens))
    assert reply.usage.prompt_tokens_details.cached_tokens == expected.prompt_tokens - 1
    assert [len(entry.top_logprobs) for entry in reply.choices[0].logprobs.content] == [2] * len(expected.tokens)
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert raw(client, "GET", "/health") == (200, {"status": "ok", "running": 0, "waiting": 0})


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


def test_message_forms(client):
    parts = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "assistant", "content": None},
    ]
    plain = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": ""}]
    first, second = (create(client, messages=messages + HELLO, max_tokens=9) for messages in (parts, plain))
    assert first.choices[0].message == second.choices[0].message


def test_a_cut_loop_is_a_stop_and_a_budget_is_a_length(folder):
    engine = scripted(folder, lambda text: [(b'["a"' + b',"a"' * 99)[len(text.partition(b"assistant:")[2]) :]])
    schema = {"type": "json_schema", "json_schema": {"name": "list", "schema": {"type": "array"}}}
    with serving(engine) as client:
        cut, short = (create(client, response_format=schema, max_tokens=budget).choices[0] for budget in (99, 5))
    assert (cut.message.content, cut.finish_reason, cut.minigen_finish_reason) == ('["a"]', "stop", "repetition")
    assert short.finish_reason == "length" and json.loads(short.message.content)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Wrapper"}}])
def test_tools(client, choice):
    tools = [openai.pydantic_function_tool(Wrapper), openai.pydantic_function_tool(Wrapper, name="Other")]
    options = {"model": "tiny", "messages": HELLO, "tools": tools, "tool_choice": choice, "max_tokens": 600}
    reply = client.chat.completions.parse(**options).choices[0]
    [call] = reply.message.tool_calls
    assert reply.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Wrapper)
    with client.chat.completions.stream(**options) as stream:
        assert (
            stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments == call.function.arguments
        )
    history = [*HELLO, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    assert create(client, messages=history, max_tokens=1).usage.prompt_tokens > len(call.function.name) + 40


def test_a_schema_request_joins_a_long_plain_one(client, engine):
    options = {"model": "tiny", "messages": HELLO, "response_format": Verdict}
    expected = client.chat.completions.parse(**options).choices[0].message.content
    plain = engine.generate(HELLO, max_tokens=600, logit_bias={1: -100}, seed=1, temperature=1).text
    hurry = slow_down(engine)
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(create, client, seed=1, temperature=1, **ENDLESS)
        time.sleep(0.3)
        assert client.chat.completions.parse(**options).choices[0].message.content == expected
        assert not long.done()
        hurry.set()
        assert long.result().choices[0].message.content == plain


TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"n": 2}, "n is"),
        ({"tools": [TOOL], "tool_choice": "auto"}, "tool_choice"),
        ({"tools": [TOOL]}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"guided_grammar": "root ::= 'a'"}, "guided_grammar"),
        ({"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar"),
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
            "at g#/type",
        ),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "content"),
        ({"messages": []}, "messages"),
        ({"temperature": "hot"}, "temperature"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
    ],
)
def test_what_is_not_supported_gets_a_400_that_names_it(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named) as caught:
        create(client, extra_body=fields)
    assert caught.value.type == "invalid_request_error"


def test_transport_errors(client):
    with pytest.raises(openai.AuthenticationError):
        create(client.with_options(api_key="wrong"))
    path = "/v1/chat/completions"
    cases = {
        404: ("GET", "/v2"),
        405: ("GET", path),
        400: ("POST", path, b"{"),
        413: ("POST", path, b" " * (MAX_BODY_BYTES + 1)),
    }
    for expected, request in cases.items():
        status, body = raw(client, *request)
        assert status == expected and body["error"].keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_full_queue_and_a_client_that_leaves(streamed, folder):
    engine = minigen.load(folder, max_batch=1)
    slow_down(engine)
    body = json.dumps({"messages": HELLO, "stream": streamed} | ENDLESS).encode()
    with serving(engine, max_queue=0) as client:
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as leaver:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nAuthorization: Bearer secret\r\nContent-Length: {len(body)}"
            leaver.sendall(head.encode() + b"\r\n\r\n" + body)
            eventually(lambda: engine._batch.running)
            [job] = engine._batch.running
            with pytest.raises(openai.RateLimitError):
                create(client)
        eventually(
            lambda: (
                raw(client, "POST", "/v1/chat/completions", json.dumps({"messages": HELLO, "max_tokens": 1}))[0] == 200
            )
        )
    assert job.result.finish_reason == "cancelled"


def test_a_stalled_client_holds_up_nobody(client):
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled:
        stalled.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{")
        assert create(client, max_tokens=2).usage.completion_tokens == 2


def test_an_exception_ends_one_request_and_health_tells_the_truth(client, engine):
    layers, engine._batch.model.layers = engine._batch.model.layers, None
    with pytest.raises(openai.InternalServerError):
        create(client)
    with pytest.raises(openai.APIError, match="TypeError"):
        list(create(client, stream=True))
    assert raw(client, "GET", "/health")[0] == 503
    engine._batch.model.layers = layers
    assert raw(client, "GET", "/health")[0] == 200


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_shut_down_cleanly(number, folder):
    command = [sys.executable, "-m", "minigen", "serve", "--model", folder, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1\S+", line)))
            stream = create(openai.OpenAI(base_url=url, api_key="any"), stream=True, **ENDLESS)
            next(stream)
            process.send_signal(number)
            assert process.wait(30) == 0 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
