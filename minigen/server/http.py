"""The server: who may call, which route answers, and how a call waits for the engine.

A handler parses, compiles and writes on its own thread, so a slow client or a slow schema delays only itself. The
engine steps on one thread for all of them, and wakes a handler when its job has news.
"""

import contextlib
import hmac
import json
import re
import threading
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any
from urllib.parse import unquote

from minigen.api.engine import Engine
from minigen.core.errors import MinigenError
from minigen.core.load import Json
from minigen.engine.job import Job, describe
from minigen.engine.request import Request
from minigen.server.chat import Chat
from minigen.server.completions import Completions
from minigen.server.fields import Fields
from minigen.server.responses import Responses
from minigen.server.route import News, Route
from minigen.server.transport import Connection, Listener, Refusal

ROUTES: dict[str, type[Route]] = {"/v1/chat/completions": Chat, "/v1/completions": Completions}
ROUTES["/v1/responses"] = Responses
LOCAL_ORIGIN = re.compile(r"[a-z-]+://(([\w.-]+\.)?localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
EXTRA_CONNECTIONS = 160  # with the default queue, this stays within the 256 open files that macOS allows
HANG_UP_SECONDS = 0.1  # how often a waiting handler looks for its client


class Server(Listener):
    def __init__(
        self,
        engine: Engine,
        name: str,
        address: tuple[str, int],
        api_key: str | None,
        max_queue: int,
        max_tokens: int,
        origins: Sequence[str] = (),
    ) -> None:
        self.engine, self.name, self.api_key, self.max_tokens = engine, name, api_key, max_tokens
        self.origins = {origin.lower().rstrip("/") for origin in origins}
        self.card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "minigen"}
        self.capacity = engine.max_batch + max_queue
        self.places = threading.Semaphore(self.capacity)
        self.stopping = self.last_failed = False
        super().__init__(address, Handler, self.capacity + EXTRA_CONNECTIONS)

    def stop(self) -> None:
        """Stop listening, and give each open request a moment to tell its client."""
        self.stopping = True
        self.shutdown()
        self.server_close()
        deadline = time.monotonic() + 10
        for _ in range(self.capacity):
            self.places.acquire(timeout=max(deadline - time.monotonic(), 0))


class Handler(Connection):
    server: Server

    def route(self) -> None:
        try:
            path = unquote(re.sub(r"^https?://[^/]*|\?.*", "", self.path)).rstrip("/")  # a proxy may send a whole URL
            self.check_origin()
            if path != "/health" and self.command != "OPTIONS":  # a browser's preflight never carries the key
                self.check_key()
            with self.receive_body() as body:
                self.dispatch(path, body)
        except OSError:
            raise
        except Exception as error:
            self.refuse(_as_refusal(error))
        self.server.mark(self.connection, busy=False)

    do_GET = do_HEAD = do_POST = do_OPTIONS = do_PUT = do_PATCH = do_DELETE = route

    def check_origin(self) -> None:
        """Any page that a browser shows could otherwise use a server on the same machine."""
        self.reply_headers["Vary"] = "Origin"
        if (origin := self.headers.get("Origin")) is None:
            return
        if not LOCAL_ORIGIN.fullmatch(origin) and self.server.origins.isdisjoint([origin.lower(), "*"]):
            raise Refusal(403, f"the origin {origin} is not allowed; see --allow-origin")
        self.reply_headers["Access-Control-Allow-Origin"] = origin

    def check_key(self) -> None:
        scheme, _, given = self.headers.get("Authorization", "").partition(" ")
        key = self.server.api_key
        if key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), key.encode())
        ):
            self.reply_headers["WWW-Authenticate"] = "Bearer"
            raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")

    def dispatch(self, path: str, body: IO[bytes]) -> None:
        server = self.server
        if path not in (*ROUTES, "/health", "/v1/models") and not path.startswith("/v1/models/"):
            way_on = "; for embeddings, use llama.cpp's server" if path.endswith("/embeddings") else ""
            raise Refusal(404, f"there is no route {self.command} {path}{way_on}")
        methods = ["POST", "OPTIONS"] if path in ROUTES else ["GET", "HEAD", "OPTIONS"]
        allowed = ", ".join(methods)
        if self.command not in methods:
            self.reply_headers["Allow"] = allowed
            raise Refusal(405, f"there is no route {self.command} {path}")
        if self.command == "OPTIONS":
            asked = self.headers.get("Access-Control-Request-Headers", "")
            cors = {"Access-Control-Allow-Methods": allowed, "Access-Control-Allow-Headers": asked}
            self.send_head(204, {"Allow": allowed} | cors)
        elif path in ROUTES:
            self.answer(ROUTES[path], body)
        elif path == "/health":
            self.health()
        elif path == "/v1/models":
            self.send_json(200, {"object": "list", "data": [server.card]})
        elif path == f"/v1/models/{server.name}".rstrip("/"):
            self.send_json(200, server.card)
        else:
            raise Refusal(404, f"this server's model is {server.name}", "model", "model_not_found")

    def health(self) -> None:
        server, engine = self.server, self.server.engine
        if server.last_failed:  # was it that request, or the engine?
            with contextlib.suppress(Refusal), self.running([Request([0], max_tokens=1)]) as jobs:
                list(self.news_of(jobs, streamed=False))
        status = "failing" if server.last_failed else "ok"
        if server.stopping:
            status = "stopping"
        counts = {"running": engine.running, "waiting": engine.waiting}
        self.send_json(200 if status == "ok" else 503, {"status": status} | counts)

    def answer(self, kind: type[Route], body: IO[bytes]) -> None:
        server = self.server
        if not server.places.acquire(blocking=False):
            raise Refusal(429, f"the queue is full: {server.capacity} requests are open; try again later")
        try:
            server.mark(self.connection, busy=True)
            route = kind(Fields(_parsed(body)), server.name, server.max_tokens, server.engine.vocabulary)
            with self.running(route.requests) as jobs:
                news = self.news_of(jobs, route.streamed)
                if route.streamed:
                    self.send_events(_events_or_error(route, news))
                else:
                    self.send_json(200, route.reply(news))
        finally:
            server.mark(self.connection, busy=False)
            server.places.release()

    @contextlib.contextmanager
    def running(self, requests: list[Request]) -> Iterator[list[Job]]:
        """However the block ends, no job is left running."""
        jobs = []
        with contextlib.ExitStack() as cleanup:
            for request in requests:
                jobs.append(self.server.engine.submit(request))
                cleanup.callback(self.server.engine.cancel, jobs[-1])
            yield jobs

    def news_of(self, jobs: list[Job], streamed: bool) -> News:
        wake = threading.Event()

        def notify() -> None:
            if streamed or all(job.result for job in jobs):
                wake.set()

        for job in jobs:
            self.server.engine.follow(job, notify)
        read = dict.fromkeys(range(len(jobs)), 0)  # of each job that has not ended, how many updates were passed on
        while read:
            wake.wait(HANG_UP_SECONDS)
            wake.clear()
            if self.has_hung_up():
                raise ConnectionAbortedError
            for index in list(read):
                result = jobs[index].result  # taken first: once it is set, all the updates are there
                for update in jobs[index].read(read[index]):
                    read[index] += 1
                    yield index, update
                if result:
                    self.server.last_failed = result.error is not None
                    if result.error:
                        raise Refusal(500, result.error)
                    del read[index]
                    yield index, result
            if read and self.server.stopping:
                raise Refusal(503, "the server is shutting down")


def _parsed(body: IO[bytes]) -> Any:
    try:
        return json.load(body)
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None


def _events_or_error(route: Route, news: News) -> Iterator[Json | str]:
    """Once a stream has begun, an error can only be its last event."""
    try:
        yield from route.events(news)
    except OSError:
        raise
    except Exception as error:
        yield route.failure(_as_refusal(error).body)


def _as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case MinigenError():
            return Refusal(400, str(error), getattr(error, "field", None))
        case RecursionError():
            return Refusal(400, "the body nests too deeply")
    return Refusal(500, describe(error))
