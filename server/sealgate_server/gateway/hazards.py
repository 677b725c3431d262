"""Requests of a valid form that would crash SGLang or tie it up, and so reach other tenants."""

import re
from collections.abc import Iterable
from typing import Any

import orjson

from sealgate_server.engine.upstream import ModelLimits
from sealgate_server.gateway.errors import ApiError, context_exceeded, wrong_kind_of_model
from sealgate_server.gateway.routes import COMPLETIONS, EMBEDDINGS, Route

MAX_SEQUENCES = 2048  # prompts times `n`
# The grammar compiler runs in the scheduler's process. A chain of 20,000 references took it past 4 GiB.
MAX_REFERENCES = 2000
MAX_SCHEMA_BYTES = 512 << 10
MAX_SCHEMA_ENTRIES = 20_000
MAX_SCHEMA_WIDTH = 1000  # its time grows with the square of an object's optional properties
# The engine tokenizes all of a prompt before it finds it too long. Real text has about 4 bytes a token.
MAX_BYTES_PER_TOKEN = 32

_OTHER_FIELDS_BYTES = 1 << 20
# Quotes within strings are escaped, so in JSON that we wrote these match only real keys.
_REFERENCE = re.compile(rb'"\$(?:ref|dynamicRef)":"(.)')
_IMAGE = re.compile(rb'url":"data:image/[^"]*')


def prompts_of(route: Route, fields: dict[str, Any]) -> list[str | list[int]]:
    """The texts or lists of token ids in a request for completions or embeddings."""
    if route is not COMPLETIONS and route is not EMBEDDINGS:
        return []
    given = fields["prompt" if route is COMPLETIONS else "input"]
    return [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given


def check_hazards(route: Route, fields: dict[str, Any], body: bytes, limits: ModelLimits | None) -> None:
    """`body` is `fields` as the engine would get them."""
    prompts, name = prompts_of(route, fields), "input" if route is EMBEDDINGS else "prompt"
    if not all(prompts):  # SGLang checks this only if all are empty
        raise _invalid(name, "It must not be empty")
    if len(prompts) * (fields.get("n") or 1) > MAX_SEQUENCES:
        raise _invalid(name, f"One request may ask for at most {MAX_SEQUENCES:,} results")
    _check_schemas(fields, body)
    if limits is None:
        return
    if limits.embedding != (route is EMBEDDINGS):
        raise wrong_kind_of_model(embedding=limits.embedding)
    _check_length(prompts, body, limits.input_tokens)
    for prompt in prompts:
        if not isinstance(prompt, str):
            _check_token_ids(name, prompt, limits.vocabulary)
    if ids := fields.get("stop_token_ids"):
        _check_token_ids("stop_token_ids", ids, limits.vocabulary)
    if biases := fields.get("logit_bias"):
        _check_token_ids("logit_bias", map(int, biases), limits.vocabulary)


def _check_schemas(fields: dict[str, Any], body: bytes) -> None:
    starts = _REFERENCE.findall(body)
    if starts.count(b"#") != len(starts):
        raise ApiError(400, "invalid_value", "A schema's `$ref` must start with `#`: nothing is fetched.")
    _at_most(MAX_REFERENCES, len(starts), "`$ref`")
    schemas = [fields[name] for name in ("tools", "response_format", "text") if fields.get(name)]
    if len(body) > MAX_SCHEMA_BYTES:
        _at_most(MAX_SCHEMA_BYTES, len(orjson.dumps(schemas)), "bytes")
    entries = 0
    while schemas:
        inner = schemas.pop()
        entries += len(inner)
        _at_most(MAX_SCHEMA_WIDTH, len(inner), "entries in one object or array")
        _at_most(MAX_SCHEMA_ENTRIES, entries, "entries")
        values = inner.values() if isinstance(inner, dict) else inner
        schemas += [value for value in values if isinstance(value, dict | list)]


def _at_most(limit: int, found: int, what: str) -> None:
    if found > limit:
        message = f"The tools and the output's schema have more than {limit:,} {what}."
        raise ApiError(400, "request_too_complex", message)


def _check_length(prompts: list[str | list[int]], body: bytes, input_tokens: int) -> None:
    most = MAX_BYTES_PER_TOKEN * input_tokens
    if any(len(prompt) > most for prompt in prompts):
        raise context_exceeded(input_tokens)
    excess = len(body) - _OTHER_FIELDS_BYTES - most * (len(prompts) or 1)
    if excess > 0 and excess > sum(image.end() - image.start() for image in _IMAGE.finditer(body)):
        raise context_exceeded(input_tokens)


def _check_token_ids(name: str, ids: Iterable[int], vocabulary: int) -> None:
    """SGLang does not check a prompt's, and one beyond the vocabulary ends its scheduler."""
    if max(ids) >= vocabulary:
        raise _invalid(name, f"This model's token ids are below {vocabulary}")


def _invalid(name: str, reason: str) -> ApiError:
    return ApiError(400, "invalid_value", f"Invalid `{name}`. {reason}.", param=name)
