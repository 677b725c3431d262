"""What the client adds to a request's body, and demands of an answer's."""

import codecs
import re

import httpcore2
import orjson

_OBJECT_START = re.compile(rb'\s*\{(?=\s*")')
_EVENT_END = b"\n\n"

# A line break within an event's text is escaped, so no text can pass for one of these lines.
_ENDINGS = rb"(?:error|response\.(?:completed|incomplete|failed))"
_TERMINAL = re.compile(
    rb'\n(?:data: ?(?:\[DONE\]|\{"error"|\{"type": ?"%b")|event: ?%b\n)' % (_ENDINGS, _ENDINGS)
)


def salted(body: bytes, salt: str) -> bytes:
    """With our `cache_salt`, unless it has one. What is no JSON object is left for the server to refuse.

    On every route, since a path has several spellings and a balancer can change it.
    """
    body = body.removeprefix(codecs.BOM_UTF8)
    if not (start := _OBJECT_START.match(body)):
        return body
    if b'"cache_salt"' not in body:  # the usual case, which needs no parsing
        return b"".join((b'{"cache_salt":"%b",' % salt.encode(), memoryview(body)[start.end() :]))
    try:
        fields = orjson.loads(body)
        return body if fields.get("cache_salt") else orjson.dumps(fields | {"cache_salt": salt})
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return body


def require_whole_json(body: bytearray, status: int) -> None:
    """EHBP has no end mark, and does not cover the status."""
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError:
        raise httpcore2.RemoteProtocolError("the answer was cut: it is not whole JSON") from None
    if status < 400 and isinstance(document, dict) and document.get("error"):
        raise httpcore2.RemoteProtocolError(f"the server's error arrived with status {status}")


class WholeEvents:
    """Passes on whole server-sent events, and demands a terminal one.

    That one is held until the body ends. The SDKs stop reading at it, so they would miss a later failure and
    drop a connection that could be used again.
    """

    def __init__(self) -> None:
        self.failed = False  # it ends in an error event
        self._held = bytearray()
        self._ended = False

    def feed(self, data: bytes) -> bytes:
        if self._held or not data.endswith(_EVENT_END):
            self._held += data
            found = self._held.rfind(_EVENT_END, max(0, len(self._held) - len(data) - 1))
            if self._ended or found < 0:
                return b""
            data = bytes(self._held[: found + len(_EVENT_END)])
            del self._held[: len(data)]
        if not (terminal := _TERMINAL.search(b"\n" + data)):
            return data
        self.failed = b"error" in terminal[0]
        self._ended, self._held = True, bytearray(data) + self._held
        return b""

    def finish(self) -> bytes:
        if not self._ended:
            raise httpcore2.RemoteProtocolError("the stream was cut: it ended without its terminal event")
        return bytes(self._held)
