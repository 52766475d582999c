"""The HTTP server: a thread for each connection, and one engine.

A handler parses, compiles and writes on its own thread, so a slow client or a slow schema delays only itself. While
it waits for tokens it takes turns at stepping the engine, and checks between steps that its client is still there.
"""

import contextlib
import hmac
import json
import select
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from minigen.engine.engine import Engine
from minigen.engine.job import Job, describe
from minigen.engine.request import Request, Result
from minigen.errors import MinigenError
from minigen.server import wire

MAX_BODY_BYTES = 8 << 20
SOCKET_TIMEOUT = 60  # seconds that one read or write may take
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        kind = ERROR_TYPES.get(status, "invalid_request_error")
        code = "invalid_api_key" if status == 401 else None
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(
        self, engine: Engine, name: str, address: tuple[str, int], api_key: str | None, max_queue: int, max_tokens: int
    ) -> None:
        self.engine, self.name, self.api_key, self.max_tokens = engine, name, api_key, max_tokens
        self.capacity = engine._batch.max_batch + max_queue
        self.places = threading.Semaphore(self.capacity)
        self.started = int(time.time())
        self.stopping = False
        self.last_failed = False
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, Handler)

    def stop(self) -> None:
        """Stop listening, and give each open request a moment to tell its client."""
        self.stopping = True
        self.shutdown()
        self.server_close()
        deadline = time.monotonic() + 10
        for _ in range(self.capacity):
            self.places.acquire(timeout=max(deadline - time.monotonic(), 0))

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a client that went away is no news
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    timeout = SOCKET_TIMEOUT
    disable_nagle_algorithm = True
    streaming = False

    def route(self) -> None:
        self.streaming = False
        try:
            body, path = self.read_body(), self.path.partition("?")[0].rstrip("/")
            routes = {"/health": "GET", "/v1/models": "GET", "/v1/chat/completions": "POST"}
            if path != "/health":
                self.check_key()
            if routes.get(path) != self.command:
                raise Refusal(405 if path in routes else 404, f"there is no route {self.command} {path}")
            if path == "/health":
                self.health()
            elif path == "/v1/models":
                model = {
                    "id": self.server.name,
                    "object": "model",
                    "created": self.server.started,
                    "owned_by": "minigen",
                }
                self.send_json(200, {"object": "list", "data": [model]})
            else:
                self.chat(body)
        except Refusal as refusal:
            self.refuse(refusal)
        except MinigenError as error:
            self.refuse(Refusal(400, str(error), getattr(error, "field", None)))
        except OSError:
            raise
        except Exception as error:
            self.refuse(Refusal(500, describe(error)))

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = route

    def read_body(self) -> bytes:
        declared = self.headers.get("Content-Length", "0").strip()
        if "Transfer-Encoding" in self.headers or not (
            declared.isascii() and declared.isdigit() and len(declared) < 20
        ):
            self.close_connection = True
            raise Refusal(411, "a body needs a valid Content-Length")
        if int(declared) > MAX_BODY_BYTES:
            self.close_connection = True
            self.refuse(Refusal(413, f"the body has {declared} bytes; the limit is {MAX_BODY_BYTES}"))
            for _ in range(min(int(declared), 16 * MAX_BODY_BYTES) >> 16):  # or the client sees a reset, not the 413
                self.rfile.read(1 << 16)
            raise ConnectionAbortedError
        return self.rfile.read(int(declared))

    def check_key(self) -> None:
        key, given = self.server.api_key, self.headers.get("Authorization", "")
        if key and not hmac.compare_digest(given.encode("latin-1"), f"Bearer {key}".encode()):
            raise Refusal(401, "the API key is missing or wrong")

    def health(self) -> None:
        server, batch = self.server, self.server.engine._batch
        if server.last_failed:  # was it that request, or the engine?
            probe = server.engine.generate_batch([Request([0], max_tokens=1)])[0]
            server.last_failed = probe.finish_reason == "error"
        status = "stopping" if server.stopping else "failing" if server.last_failed else "ok"
        counts = {"running": len(batch.running), "waiting": len(batch.waiting)}
        self.send_json(200 if status == "ok" else 503, {"status": status} | counts)

    def chat(self, body: bytes) -> None:
        server, engine = self.server, self.server.engine
        if not server.places.acquire(blocking=False):
            raise Refusal(429, f"the queue is full: {server.capacity} requests are open; try again later")
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(server.places.release)
            try:
                chat = wire.Chat(json.loads(body), server.name, server.max_tokens, False)
            except (ValueError, RecursionError) as error:
                raise Refusal(400, f"the body is not valid JSON: {error}") from None
            job = engine.submit(chat.request)
            cleanup.callback(engine.cancel, job)
            if chat.streamed:
                self.stream(chat, job)
            else:
                self.wait(job, pieces=sys.maxsize)
                self.send_json(200, chat.reply(self.result_of(job), engine.vocabulary))

    def stream(self, chat: wire.Chat, job: Job) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Cache-Control", "no-cache")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.streaming = True
        self.send_event(chat.chunk({"role": "assistant", "content": None if chat.tools else ""}))
        sent, ended = 0, False
        while not ended:
            self.wait(job, pieces=sys.maxsize if chat.tools else sent)  # a call is sent whole
            ended = job.result is not None
            updates = job.read(sent)
            pieces, reports = [update.text for update in updates], [entry for u in updates for entry in u.logprobs]
            logprobs = wire.logprobs(reports or None, self.server.engine.vocabulary)
            if chat.tools:
                call = {"index": 0} | chat.tool_call(self.result_of(job))
                self.send_event(chat.chunk({"tool_calls": [call]}, logprobs=logprobs))
            elif pieces or logprobs:
                self.send_event(chat.chunk({"content": "".join(pieces)}, logprobs=logprobs))
            sent += len(updates)
        result = self.result_of(job)
        self.send_event(chat.chunk({}, **chat.ending(result)))
        if chat.streams_usage:
            self.send_event(chat.frame([]) | {"usage": wire.usage(result)})
        self.send_event("[DONE]", last=True)

    def wait(self, job: Job, pieces: int) -> None:
        """Until the job has ended or has more than this many pieces."""
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)

        def ready() -> bool:
            if poll.poll(0) and not self.connection.recv(1, socket.MSG_PEEK):
                raise ConnectionAbortedError
            if self.server.stopping and job.result is None:
                raise Refusal(503, "the server is shutting down")
            return job.result is not None or len(job.output.entries) > pieces

        self.server.engine._step_until(ready)

    def result_of(self, job: Job) -> Result:
        assert job.result
        self.server.last_failed = job.result.error is not None
        if job.result.error:
            raise Refusal(500, job.result.error)
        return job.result

    def refuse(self, refusal: Refusal) -> None:
        if self.streaming:
            self.send_event(refusal.body, last=True)
        else:
            self.send_json(refusal.status, refusal.body)

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """The base class calls this for a request that is not HTTP, and would answer in HTML."""
        self.close_connection = True
        self.refuse(Refusal(405 if code == 501 else code, message or "bad request"))

    def send_json(self, status: int, body: wire.Json) -> None:
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(data)

    def send_event(self, event: wire.Json | str, last: bool = False) -> None:
        data = f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n%s" % (len(data), data, b"0\r\n\r\n" if last else b""))
