"""How calls share the engine: the queue, clients that leave, failures and signals."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.scripted import scripted
from tests.server.serving import CHAT, HELLO, Verdict, create, eventually, raw
from tests.server.serving import serving as serving


class Script:
    """A model that writes "a" for ever, slowly until it is told to hurry."""

    def __init__(self):
        self.hurry, self.threads, self.broken = threading.Event(), set(), False

    def __call__(self, text):
        self.threads.add(threading.current_thread())
        self.hurry.wait(0.02)
        if self.broken:
            raise TypeError("broken")
        return [b"a"]


@pytest.mark.heavy
def test_a_schema_request_joins_a_long_plain_one_on_one_thread(folder):
    script = Script()
    engine = scripted(folder, script, drafting=False)
    with serving(engine) as client, ThreadPoolExecutor(1) as pool:
        long = pool.submit(create, client, max_tokens=500)
        eventually(lambda: engine.running)
        reply = client.chat.completions.parse(model="any", messages=HELLO, response_format=Verdict)
        assert isinstance(reply.choices[0].message.parsed, Verdict) and not long.done()
        assert raw(client, "GET", "/health")[1] == {"status": "ok", "running": 1, "waiting": 0}
        script.hurry.set()
        assert long.result().choices[0].message.content == "a" * 500
    assert len(script.threads) == 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_full_queue_and_a_client_that_leaves(streamed, folder):
    engine = scripted(folder, Script(), max_batch=1, drafting=False)
    body = json.dumps({"messages": HELLO, "stream": streamed, "max_tokens": 2000, "n": 2}).encode()
    with serving(engine, max_queue=0) as client:
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as leaver:
            head = f"POST {CHAT} HTTP/1.1\r\nAuthorization: Bearer secret\r\nContent-Length: {len(body)}"
            leaver.sendall(head.encode() + b"\r\n\r\n" + body)
            eventually(lambda: engine.running)
            with pytest.raises(openai.RateLimitError):
                create(client)
        eventually(lambda: raw(client, "POST", CHAT, json.dumps({"messages": HELLO, "max_tokens": 1}))[0] == 200)
        assert (engine.running, engine.waiting) == (0, 0)


def test_an_exception_ends_one_request_and_health_tells_the_truth(folder, expects_fallback):
    script = Script()
    script.broken = True
    with serving(scripted(folder, script)) as client:
        with pytest.raises(openai.InternalServerError):
            create(client)
        with pytest.raises(openai.APIError, match="TypeError"):
            list(create(client, stream=True))
        with pytest.raises(openai.APIError, match="TypeError"):
            list(client.responses.create(model="any", input="a", stream=True))
        assert raw(client, "GET", "/health")[0] == 503
        script.broken = False
        assert raw(client, "GET", "/health")[0] == 200


def test_models(client):
    [listed] = client.models.list()
    assert listed == client.models.retrieve("owner/tiny") and raw(client, "GET", "/v1/models/owner/tiny")[0] == 200
    with pytest.raises(openai.NotFoundError, match="owner/tiny"):
        client.models.retrieve("other")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_shut_down_cleanly(number, folder):
    command = [sys.executable, "-m", "minigen", "serve", "--model", folder, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stderr if (found := re.search(r"http://127\.0\.0\.1\S+", line)))
            stream = create(
                openai.OpenAI(base_url=url, api_key="any"), stream=True, logit_bias={"1": -100}, max_tokens=1500
            )
            next(stream)
            process.send_signal(number)
            assert process.wait(30) == 0 and "Traceback" not in process.stderr.read()
        finally:
            process.kill()
