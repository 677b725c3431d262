"""Bounds on a JSON text's shape, checked before parsing: 64 MiB of `[],` would parse into gigabytes."""

from itertools import accumulate

from sealgate_server.gateway.errors import ApiError

MAX_DEPTH = 100
MAX_CONTAINERS = 200_000  # objects and arrays
MAX_STRINGS = 1_000_000
MAX_VALUES = 2_500_000  # a prompt may be a list of token ids

_SLICE_BYTES = 1 << 20  # other threads get the interpreter between slices
_SAME_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = {ord("["): 1, ord("]"): -1}


def check_shape(text: bytes) -> None:
    if len(text) <= MAX_CONTAINERS and text.count(b"{") + text.count(b"[") <= MAX_DEPTH:
        return
    quotes = containers = values = depth = 0
    escape = b""
    for start in range(0, len(text), _SLICE_BYTES):
        piece = (escape + text[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        between_quotes = piece.translate(_SAME_BRACKETS, _NOT_STRUCTURE).split(b'"')
        structure = b"".join(between_quotes[quotes % 2 :: 2])
        brackets = structure.replace(b",", b"")
        quotes += len(between_quotes) - 1
        values += len(structure) - len(brackets)
        containers += brackets.count(b"[")
        _at_most(MAX_STRINGS, quotes // 2, "strings")
        _at_most(MAX_VALUES, values, "values")
        _at_most(MAX_CONTAINERS, containers, "objects and arrays")
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        _at_most(MAX_DEPTH, max(depths), "levels of nesting")
        depth = depths[-1]


def _at_most(limit: int, found: int, what: str) -> None:
    if found > limit:
        raise ApiError(400, "request_too_complex", f"The body has more than {limit:,} {what}.")
