"""Plain request handlers, and a loopback server for them."""

import json
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

_MAX_BODY_BYTES = 16 << 20


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: Mapping[str, str] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)  # names in lower case
    body: bytes = b""


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)


Handler = Callable[[Request], Response]


def compact_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def json_response(value: object, status: int = 200) -> Response:
    return Response(status, compact_json(value).encode(), {"Content-Type": "application/json"})


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler: Handler) -> None:
        super().__init__(("127.0.0.1", 0), _Exchange)
        self.handler = handler

    def server_bind(self) -> None:
        # HTTPServer's own asks DNS for its name, which can stall for seconds.
        socketserver.TCPServer.server_bind(self)


class _Exchange(BaseHTTPRequestHandler):
    server: _Server
    timeout = 30

    def do_GET(self) -> None:
        response = self._response()
        with suppress(ConnectionError):
            self.send_response(response.status)
            for name, value in {"Content-Length": str(len(response.body)), **response.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.body)

    do_POST = do_GET

    def _response(self) -> Response:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal():
            return Response(400)
        if len(length) > 9 or int(length) > _MAX_BODY_BYTES:
            return Response(413)
        url = urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(length))
        return self.server.handler(Request(self.command, url.path, dict(parse_qsl(url.query)), headers, body))

    def log_message(self, format: str, *args: object) -> None:
        """Keep the terminal quiet."""


@contextmanager
def serve(handler: Handler) -> Iterator[str]:
    """Run `handler` on a free loopback port, and yield its URL."""
    with _Server(handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
            thread.join()
