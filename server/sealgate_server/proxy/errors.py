"""The proxy's own errors, in OpenAI's shape."""

from dataclasses import dataclass, field

import httpx2
import orjson

from sealgate.errors import Kind, Refusal, SealgateError, printable


@dataclass
class ProxyError(Exception):
    status: int
    code: str
    message: str
    final: bool = False  # trying again will not help
    details: dict[str, object] = field(default_factory=dict)

    def as_dict(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"message": self.message, "type": kind, "param": None, "code": self.code, **self.details}

    def body(self) -> bytes:
        return orjson.dumps({"error": self.as_dict()})

    def event(self, path: str) -> bytes:
        """Ends a stream as the server would."""
        if not path.endswith("/responses"):
            return b"data: %b\n\n" % self.body()
        fields = self.as_dict()
        return b"event: error\ndata: %b\n\n" % orjson.dumps({**fields, "type": "error", "error": fields})


def from_upstream(error: SealgateError | httpx2.TransportError) -> ProxyError:
    if isinstance(error, Refusal):
        final = error.kind is not Kind.COULD_NOT_CHECK
        message = f"sealgate proxy refused the server: {error}"
        return ProxyError(502 if final else 503, error.failures[0].id, message, final, error.as_dict())
    if isinstance(error, SealgateError):
        return ProxyError(500, "proxy_error", f"sealgate proxy: {error}. {error.next_step}", final=True)
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
        reason = printable(str(error) or "no answer in time")
        return ProxyError(502, "server_unreachable", f"sealgate proxy cannot reach the server: {reason}")
    return ProxyError(502, "answer_cut", "The server's answer was cut before its end.")
