"""From a caller's body to the engine's. The engine never gets the caller's own bytes."""

import codecs
import hmac
import secrets
from typing import Any, NamedTuple

import orjson
from pydantic import ValidationError

from sealgate_server.engine.upstream import ModelLimits
from sealgate_server.gateway.errors import ApiError, unknown_model
from sealgate_server.gateway.hazards import check_hazards, prompts_of
from sealgate_server.gateway.json_limits import check_shape
from sealgate_server.gateway.routes import DEFINITIONS, EMBEDDINGS, RESPONSES, Route

# Dropping one of these would give the caller something other than what was asked for.
REFUSED_FIELDS = {
    **dict.fromkeys(
        ("store", "background", "previous_response_id", "conversation", "session_id", "session_params"),
        "this server stores nothing; send the whole conversation each time",
    ),
    **dict.fromkeys(("functions", "function_call"), "use `tools` and `tool_choice`"),
    "json_schema": "use `response_format`",
    "extra_key": "use `cache_salt`",
    "stop_regex": "use `stop`",
    **dict.fromkeys(("audio", "web_search_options"), "this server does not offer it"),
    **dict.fromkeys(
        (
            *("bootstrap_host", "bootstrap_port", "bootstrap_room", "routed_dp_rank", "data_parallel_rank"),
            *("disagg_prefill_dp_rank", "priority", "rid", "request_id", "custom_labels", "custom_params"),
            *("custom_logit_processor", "lora_path", "chat_template", "watermark", "input_ids"),
            *("input_embeds", "embed_overrides", "embed_override_token_id", "mm_processor_kwargs"),
            *("images_config", "video_config", "doc_split_options", "return_hidden_states"),
            *("return_routed_experts", "return_cached_tokens_details", "return_spec_tokens_details"),
            *("return_token_ids", "return_prompt_token_ids", "return_meta_info"),
        ),
        "it would change how the engine works or what it reveals",
    ),
}

_FIELD_NAMES = {name for schema in DEFINITIONS.values() for name in schema["properties"]}


class Prepared(NamedTuple):
    body: bytes
    stream: bool
    wants_usage: bool
    padded: bool
    one_choice: bool


class Preparer:
    def __init__(self, served_name: str) -> None:
        self._served_name = served_name
        self._salt_secret = secrets.token_bytes(32)

    def prepare(self, route: Route, raw: bytes, key_hash: str, limits: ModelLimits | None) -> Prepared:
        fields = _validated(route, _parsed(raw))
        if fields["model"] != self._served_name:
            raise unknown_model(self._served_name)
        stream = bool(fields.get("stream"))
        options = fields.pop("stream_options", None) or {}
        padded = options.pop("include_obfuscation", None) is not False
        if route is RESPONSES:
            fields["store"] = False
        elif stream:
            fields["stream_options"] = {**options, "include_usage": True}  # for the metrics
        if route is not EMBEDDINGS:  # SGLang takes no salt there, so its cache is off for such models
            # The hash has a fixed length, so no two pairs give the same message.
            message = (key_hash + (fields.get("cache_salt") or "")).encode()
            fields["cache_salt"] = hmac.digest(self._salt_secret, message, "sha256").hex()
        # A serializer warning would quote the value.
        body = route.schema.serializer.to_json(fields, exclude_none=True, warnings=False)
        check_hazards(route, fields, body, limits)
        one_choice = len(prompts_of(route, fields)) <= 1 and fields.get("n") in (None, 1)
        return Prepared(body, stream, bool(options.get("include_usage")), padded, one_choice)


def _parsed(raw: bytes) -> dict[str, Any]:
    check_shape(raw)
    try:
        document = orjson.loads(raw.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        message = f"The body is not JSON in UTF-8: {error.msg} (line {error.lineno}, column {error.colno})."
        raise ApiError(400, "invalid_json", message) from None
    if not isinstance(document, dict):
        raise ApiError(400, "invalid_json", "The body must be a JSON object.")
    return document


def _validated(route: Route, document: dict[str, Any]) -> dict[str, Any]:
    for name in sorted(REFUSED_FIELDS.keys() & document.keys()):
        if document[name]:
            message = f"`{name}` is not supported: {REFUSED_FIELDS[name]}."
            raise ApiError(400, "unsupported_parameter", message, param=name)
    try:
        fields: dict[str, Any] = route.schema.validator.validate_python(document)
    except ValidationError as error:
        raise _explained(error) from None
    return fields


def _explained(error: ValidationError) -> ApiError:
    """Of a union's alternatives, the one that got furthest tells what the caller meant."""
    problem = max(error.errors(include_input=False, include_url=False), key=lambda each: len(each["loc"]))
    kind, context = problem["type"], problem.get("ctx", {})
    param = ""
    for before, part in zip((None, *problem["loc"]), problem["loc"], strict=False):
        # A location also holds the caller's own keys, the names of types, and a tag after a part's index.
        is_tag = isinstance(before, int) and param.rpartition("[")[0].endswith(("content", "output"))
        if isinstance(part, int):
            param += f"[{part}]"
        elif part in _FIELD_NAMES and not (is_tag and part is not problem["loc"][-1]):
            param += f".{part}" if param else part
    if kind == "missing":
        return ApiError(400, "missing_required_parameter", f"`{param}` is required.", param=param)
    if kind == "extra_forbidden":
        reason = f"Only these are allowed: {', '.join(DEFINITIONS['TemplateOptions']['properties'])}"
    elif kind in ("union_tag_invalid", "union_tag_not_found"):  # pydantic would quote the tag
        reason = f"Its `type` should be one of {context.get('expected_tags', 'the documented ones')}"
    elif kind == "string_pattern_mismatch" and param.endswith("url"):
        reason = "Only inline PNG, JPEG, GIF and WebP images are accepted, as `data:image/png;base64,...`"
    else:
        reason = problem["msg"]
    return ApiError(400, "invalid_value", f"Invalid `{param}`. {reason}.", param=param)
