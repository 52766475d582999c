"""A server on a loopback socket, and what its tests share."""

import contextlib
import http.client
import json
import threading
import time
from typing import Literal

import openai
from pydantic import BaseModel

from minigen.server.http import Server

HELLO = [{"role": "user", "content": "hello"}]
CHAT = "/v1/chat/completions"


class Verdict(BaseModel):
    label: Literal["yes", "no"]
    sure: bool


class Wrapper(BaseModel):
    verdict: Verdict


@contextlib.contextmanager
def serving(engine, max_queue=8, origins=()):
    """Gives the official client, which checks each reply and event against its own types."""
    server = Server(engine, "owner/tiny", ("127.0.0.1", 0), "secret", max_queue, 200, origins)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/v1"
    try:
        with openai.OpenAI(base_url=url, api_key="secret", max_retries=0, _strict_response_validation=True) as client:
            yield client
    finally:
        server.stop()


def create(client, **options):
    return client.chat.completions.create(**{"model": "any", "messages": HELLO} | options)


def raw(client, method, path, body=None, **headers):
    """The status, the JSON if there is any, and the headers."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=30)) as connection:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, body, {"Authorization": "Bearer secret"} | headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null"), response.headers


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
