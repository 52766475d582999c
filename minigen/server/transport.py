"""JSON and server-sent events over HTTP/1.1, with a thread for each connection. Nothing here knows of the engine."""

import contextlib
import itertools
import json
import re
import socket
import socketserver
import sys
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from typing import IO, Any

MAX_BODY_BYTES = 8 << 20
PIECE_BYTES = 1 << 16
SOCKET_TIMEOUT = 60  # seconds that one read or write may take
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, field: str | None = None, code: str | None = None) -> None:
        kind = ERROR_TYPES.get(status, "invalid_request_error")
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


class Listener(socketserver.ThreadingTCPServer):
    """Not `HTTPServer`, which looks up the machine's name as it starts and can stall for half a minute."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 256

    def __init__(self, address: tuple[str, int], handler: type["Connection"], max_connections: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, handler)
        self.server_port, self.max_connections = self.server_address[1], max_connections
        self._busy: dict[socket.socket, bool] = {}  # the connection that has been quiet longest comes first
        self._lock = threading.Lock()

    def mark(self, connection: socket.socket, busy: bool) -> None:
        """Past the limit, close a connection that is not being answered, so that idle ones cannot shut others out."""
        with self._lock:
            self._busy.pop(connection, None)
            self._busy[connection] = busy
            if len(self._busy) > self.max_connections:
                quietest = next(other for other in self._busy if not self._busy[other])
                del self._busy[quietest]
                with contextlib.suppress(OSError):
                    quietest.shutdown(socket.SHUT_RDWR)

    def process_request(self, request: Any, client_address: Any) -> None:
        self.mark(request, busy=False)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._busy.pop(request, None)
            request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a client that went away is no news
            super().handle_error(request, client_address)


class Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = SOCKET_TIMEOUT
    disable_nagle_algorithm = True

    def handle_one_request(self) -> None:
        self.reply_headers: dict[str, str] = {}
        self.body_read = False
        super().handle_one_request()

    def receive_body(self) -> IO[bytes]:
        """All but the start of a body waits on disk, so that many slow uploads take little memory."""
        body = tempfile.SpooledTemporaryFile(PIECE_BYTES)  # noqa: SIM115
        for size in self._chunk_sizes() if "Transfer-Encoding" in self.headers else [self._content_length()]:
            end = body.tell() + size
            if end > MAX_BODY_BYTES:
                raise Refusal(413, f"the body has {end} bytes or more; the limit is {MAX_BODY_BYTES}")
            while body.tell() < end:
                if not body.write(self.rfile.read(min(end - body.tell(), PIECE_BYTES))):
                    raise ConnectionAbortedError
        self.body_read = True
        body.seek(0)
        return body

    def _content_length(self) -> int:
        declared = ",".join({value.strip() for value in self.headers.get_all("Content-Length", ["0"])})
        if not re.fullmatch(r"[0-9]{1,19}", declared):
            raise Refusal(400, "Content-Length must be one number")
        return int(declared)

    def _chunk_sizes(self) -> Iterator[int]:
        """The caller reads each chunk before it asks for the next size."""
        if self.headers["Transfer-Encoding"].strip().lower() != "chunked" or "Content-Length" in self.headers:
            raise Refusal(400, "Transfer-Encoding must be chunked, and cannot stand beside Content-Length")
        while header := re.fullmatch(rb"([0-9a-fA-F]{1,16})[ \t]*(;.*)?\r\n", self.rfile.readline(1024)):
            if not (size := int(header[1], 16)):
                if b"\r\n" in (self.rfile.readline(1024) for _ in range(100)):  # skips the trailers
                    return
                break
            yield size
            if self.rfile.read(2) != b"\r\n":
                break
        raise Refusal(400, "the body's chunks are malformed")

    def has_hung_up(self) -> bool:
        self.connection.setblocking(False)
        try:
            return not self.connection.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        finally:
            self.connection.settimeout(self.timeout)

    def send_head(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        if self.close_connection or not self.body_read or self.request_version == "HTTP/1.0":
            headers = headers | {"Connection": "close"}
        for name, value in (self.reply_headers | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def send_json(self, status: int, body: Any) -> None:
        data = json.dumps(body).encode()
        self.send_head(status, {"Content-Type": "application/json", "Content-Length": str(len(data))})
        if self.command != "HEAD":
            self.wfile.write(data)

    def send_events(self, events: Iterator[Any]) -> None:
        chunked = self.request_version != "HTTP/1.0"  # there, closing the connection ends the body
        framing = {"Transfer-Encoding": "chunked"} if chunked else {}
        self.send_head(200, {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"} | framing)
        for data in itertools.chain(map(_event_text, events), [b""]):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if chunked else data)

    def refuse(self, refusal: Refusal) -> None:
        self.send_json(refusal.status, refusal.body)
        if not self.body_read:  # closing on unread data would show the client a reset, and not the refusal
            self.connection.shutdown(socket.SHUT_WR)
            for _ in range(16 * MAX_BODY_BYTES // PIECE_BYTES):
                if not self.rfile.read(PIECE_BYTES):
                    break

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """The base class calls this for a request that is not HTTP, and would answer in HTML."""
        self.refuse(Refusal(405 if code == 501 else code, message or "bad request"))


def _event_text(event: Any) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
