"""Asking a server for a receipt with nothing but the protocol's own parts."""

import json

from sealgate.protocol import ehbp
from sealgate.protocol.identity import parse_identity
from sealgate.protocol.receipt import RECEIPT_HEADER, ReceiptChecker


def ask_with_receipt(post, published, path, body, *, encrypted=False):
    """`post(path, content, headers)` gives a response. Returns that, and the checker that has seen it."""
    request = json.dumps(body).encode()
    sender = ehbp.Sender(parse_identity(published.bundle.identity).keys.body) if encrypted else None
    checker = ReceiptChecker(published, path, request, ehbp_secret=sender and sender.secret)
    if sender:
        response = post(path, sender.seal(request), checker.headers | sender.headers)
        answer = sender.response_reader(response.headers.get(ehbp.NONCE_HEADER)).feed(response.content)
    else:
        response = post(path, request, checker.headers)
        answer = response.content
    streamed = response.headers["content-type"].startswith("text/event-stream")
    checker.start(response.status_code, response.headers.get(RECEIPT_HEADER), streamed=streamed)
    checker.feed(answer)
    return response, checker
