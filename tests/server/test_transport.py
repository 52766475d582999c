"""HTTP itself: bodies, keys, origins and connections."""

import contextlib
import json
import socket

import openai
import pytest

from minigen.server import http
from minigen.server.transport import MAX_BODY_BYTES
from tests.server.serving import CHAT, HELLO, create, raw, serving

BODY = json.dumps({"messages": HELLO, "guided_choice": ["yes"]}).encode()
KEY = "Authorization: Bearer secret"


def connect(client):
    return socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30)


def exchange(client, *head, body=b""):
    """All that the server sends until it closes the connection."""
    with connect(client) as connection:
        connection.sendall("\r\n".join([*head, "", ""]).encode() + body)
        return connection.makefile("rb").read()


def test_errors_have_openais_shape(client):
    with pytest.raises(openai.AuthenticationError):
        create(client.with_options(api_key="wrong"))
    cases = [(404, "GET", "/v2", None), (405, "GET", CHAT, None), (405, "TRACE", CHAT, None)]
    cases += [(404, "POST", "/v1/embeddings", b"{}")]
    cases += [(400, "POST", CHAT, body) for body in (b"{", b"[]", b"\xff", b"[" * 100_000)]
    cases += [(413, "POST", CHAT, body) for body in (b" " * (MAX_BODY_BYTES + 1), iter([b" " * MAX_BODY_BYTES, b" "]))]
    for expected, *request in cases:
        status, body, _ = raw(client, *request)
        assert status == expected and body["error"].keys() == {"message", "type", "param", "code"}
    assert raw(client, "GET", CHAT)[2]["Allow"] == "POST, OPTIONS"


def test_a_chunked_body_with_extensions_and_trailers(client):
    chunks = b"a;x=y\r\n%s\r\n%X\r\n%s\r\n0\r\nTrailer: 1\r\n\r\n" % (BODY[:10], len(BODY) - 10, BODY[10:])
    after = b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    reply = exchange(client, f"POST {CHAT} HTTP/1.1", KEY, "Transfer-Encoding: chunked", body=chunks + after)
    assert reply.count(b"HTTP/1.1 200") == 2 and b'"content": "yes"' in reply


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        (["Transfer-Encoding: chunked"], b"-1\r\n"),
        (["Transfer-Encoding: chunked"], b"1\r\nabc\r\n"),
        (["Transfer-Encoding: gzip"], b""),
        (["Transfer-Encoding: chunked", "Content-Length: 2"], b""),
        (["Content-Length: -1"], b""),
        (["Content-Length: 1", "Content-Length: 2"], b""),
    ],
)
def test_a_body_of_unclear_length_ends_the_connection(client, headers, body):
    assert exchange(client, f"POST {CHAT} HTTP/1.1", KEY, *headers, body=body).startswith(b"HTTP/1.1 400")


def test_the_key_is_checked_before_the_body_is_read(client):
    reply = exchange(client, f"POST {CHAT} HTTP/1.1", f"Content-Length: {MAX_BODY_BYTES}", body=b"{")
    assert reply.startswith(b"HTTP/1.1 401") and b"WWW-Authenticate: Bearer" in reply
    assert raw(client, "POST", CHAT, b" " * MAX_BODY_BYTES, Authorization="")[0] == 401
    assert raw(client, "POST", CHAT, BODY, Authorization="bearer secret")[0] == 200
    assert raw(client, "POST", CHAT, BODY, Authorization="Bearer SECRET")[0] == 401


def test_head_has_the_headers_of_get_and_no_body(client):
    reply = exchange(client, "HEAD /v1/models HTTP/1.1", KEY, "Connection: close")
    length = raw(client, "GET", "/v1/models")[2]["Content-Length"]
    assert reply.startswith(b"HTTP/1.1 200") and reply.endswith(b"\r\n\r\n") and f"Length: {length}".encode() in reply


def test_a_stream_over_http_1_0_is_not_chunked(client):
    body = BODY[:-1] + b', "stream": true}'
    reply = exchange(client, f"POST {CHAT} HTTP/1.0", KEY, f"Content-Length: {len(body)}", body=body)
    head, _, events = reply.partition(b"\r\n\r\n")
    assert b"chunked" not in head and events.startswith(b"data: {") and events.endswith(b"}\n\ndata: [DONE]\n\n")


def test_origins(engine):
    with serving(engine, origins=["https://app.example/"]) as client:
        for origin in ("https://app.example", "http://localhost:3000", "http://127.0.0.1", "http://[::1]:8"):
            asked = {"Access_Control_Request_Headers": "authorization", "Authorization": ""}
            status, _, headers = raw(client, "OPTIONS", CHAT, Origin=origin, **asked)
            assert (status, headers["Access-Control-Allow-Headers"]) == (204, "authorization")
            status, _, more = raw(client, "POST", CHAT, BODY, Origin=origin)
            assert (
                status == 200
                and more["Access-Control-Allow-Origin"] == headers["Access-Control-Allow-Origin"] == origin
            )
        for origin in ("https://other.example", "http://localhost.example", "http://127.0.0.1.example", "null"):
            for method in ("POST", "OPTIONS"):
                status, _, headers = raw(client, method, CHAT, BODY, Origin=origin)
                assert status == 403 and "Access-Control-Allow-Origin" not in headers
    with serving(engine, origins=["*"]) as client:
        assert raw(client, "POST", CHAT, BODY, Origin="https://other.example")[0] == 200


def test_unfinished_uploads_make_way_for_a_client(engine, monkeypatch):
    monkeypatch.setattr(http, "EXTRA_CONNECTIONS", 2)
    with serving(engine, max_queue=0) as client, contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(connect(client)) for _ in range(engine.max_batch + 2)]
        for connection in stalled[1:]:
            connection.sendall(f"POST {CHAT} HTTP/1.1\r\n{KEY}\r\nContent-Length: 99\r\n\r\n{{".encode())
        assert create(client, max_tokens=2).usage.completion_tokens == 2
        assert stalled[0].recv(1) == b""


def test_starting_looks_up_no_name(engine, monkeypatch):
    monkeypatch.delattr(socket, "getfqdn")
    with serving(engine) as client:
        assert raw(client, "GET", "/health")[0] == 200
