"""The set-up of an endpoint: what Sealgate, SGLang or vLLM tell of themselves, and what the user states."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError

from sealgate.documents.parsing import describe, parse_json
from sealgate.errors import InputError, SealgateError, printable
from sealgate_server.overhead.endpoint import Endpoint, RequestFailed
from sealgate_server.overhead.setup import NO_GATEWAY, SETUP_ROUTE, Setup, Text

# Those that bear on speed. The rest of /server_info has paths, ports and, in old releases, keys.
_SGLANG_SETTINGS = (
    *("device", "dtype", "quantization", "kv_cache_dtype", "context_length", "page_size"),
    *("tp_size", "dp_size", "pp_size", "ep_size", "max_running_requests", "max_total_tokens"),
    *("chunked_prefill_size", "max_prefill_tokens", "schedule_policy", "stream_interval"),
    *("attention_backend", "sampling_backend", "moe_runner_backend", "enable_torch_compile"),
    *("disable_cuda_graph", "disable_radix_cache", "disable_overlap_schedule", "disable_custom_all_reduce"),
    *("enable_mixed_chunk", "enable_hierarchical_cache"),
    *("speculative_algorithm", "speculative_num_steps", "speculative_num_draft_tokens"),
)
_MULTICAST_SETTINGS = ("enable_symm_mem", "enable_torch_symm_mem", "enable_nccl_nvls")


class _Card(BaseModel):
    id: Text
    owned_by: object = None


class _Models(BaseModel):
    data: list[_Card]


async def discover(endpoint: Endpoint, model: str | None) -> Setup:
    """Also sets the endpoint's model."""
    card = await _choose_model(endpoint, model)
    endpoint.model = card.id
    if (own := await _optional(endpoint, SETUP_ROUTE)).get("sealgate_version"):
        setup = parse_json(Setup, orjson.dumps(own), SETUP_ROUTE)
    elif card.owned_by == "vllm":
        version = (await _optional(endpoint, "/version")).get("version")
        setup = Setup(engine="vllm", engine_version=_text(version), sealgate_version=NO_GATEWAY)
    elif card.owned_by == "sglang" and (info := await _optional(endpoint, "/server_info")):
        setup = sglang_setup(info).model_copy(update={"sealgate_version": NO_GATEWAY})
    else:
        setup = Setup()
    return setup.model_copy(update={"model": card.id, "cc": "simulated" if endpoint.simulated else setup.cc})


def sglang_setup(info: Mapping[str, Any]) -> Setup:
    """From `/server_info`, which SGLang's client also puts into its result files."""
    settings = {name: info.get(name) for name in (*_SGLANG_SETTINGS, *_MULTICAST_SETTINGS)}
    adaptations = {}
    if "disable_overlap_schedule" in info:
        adaptations["overlap_scheduling"] = (
            not info["disable_overlap_schedule"] and info.get("pp_size", 1) == 1
        )
    if any(name in info for name in _MULTICAST_SETTINGS):
        fused = info.get("flashinfer_allreduce_fusion_backend") not in (None, "trtllm")
        adaptations["no_multicast"] = not fused and not any(map(info.get, _MULTICAST_SETTINGS))
    # These routes can show that graphs are off, but not that they are used.
    with suppress(KeyError, TypeError):
        chosen = info["cuda_graph_config"]["prefill"]["backend"] == "breakable"
        if not chosen or info["startup_time"]["cuda_graph"]["prefill"] <= 0:
            adaptations["piecewise_graphs"] = False
    try:
        return Setup(
            model=_text(info.get("served_model_name")),
            gpus=() if info.get("device") == "cpu" else None,
            engine="sglang",
            engine_version=_text(info.get("version")),
            engine_settings={name: value for name, value in settings.items() if value is not None},
            adaptations=adaptations,
        )
    except ValidationError as error:
        raise InputError(f"SGLang's server_info is not as expected: {describe(Setup, error)}") from None


def with_stated(setup: Setup, stated: Mapping[str, object]) -> tuple[Setup, tuple[str, ...]]:
    """Fills what the server did not tell, and names those fields. The user cannot overrule the server."""
    filled = {}
    for name, value in stated.items():
        told = getattr(setup, name)
        if told in (None, "unknown"):
            filled[name] = value
        elif told != value:
            shown = setup.gpu_summary() if name == "gpus" else told
            raise InputError(
                f"the server itself gives {name} as {printable(shown)}", next_step=f"Drop --{name}."
            )
    try:
        return Setup.model_validate(setup.model_dump() | filled), tuple(filled)
    except ValidationError as error:
        raise InputError(describe(Setup, error)) from None


async def _choose_model(endpoint: Endpoint, model: str | None) -> _Card:
    try:
        cards = _Models.model_validate_json(await endpoint.get("/v1/models")).data
    except ValidationError:
        raise SealgateError("/v1/models did not answer with a list of models") from None
    except RequestFailed as failure:
        if not (model and failure.refused):
            raise
        cards = []
    if model:
        return next((card for card in cards if card.id == model), _Card.model_construct(id=model))
    if len(cards) != 1:
        names = printable(", ".join(card.id for card in cards)) or "none"
        raise InputError(f"the server's models are: {names}", next_step="Choose one with --model.")
    return cards[0]


async def _optional(endpoint: Endpoint, path: str) -> dict[str, Any]:
    """Nothing if the endpoint has no such route. A server that is not ready is an error."""
    try:
        document = orjson.loads(await endpoint.get(path))
    except orjson.JSONDecodeError:
        return {}
    except RequestFailed as failure:
        if failure.cause == "http-429" or not failure.cause.startswith(("http-3", "http-4")):
            raise
        return {}
    return document if isinstance(document, dict) else {}


def _text(value: object) -> str | None:
    return value[:200] if isinstance(value, str) else None
