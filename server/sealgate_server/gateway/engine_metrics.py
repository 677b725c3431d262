"""SGLang's metrics, less every series with a label that is not known to be free of callers' text."""

import asyncio
import re

from sealgate_server.gateway.engine_client import EngineClient
from sealgate_server.status import Upstream

_TIMEOUT_SECONDS = 2
_MAX_BYTES = 16 << 20

_SAFE_LABELS = (
    *("model_name", "engine_type", "tp_rank", "pp_rank", "dp_rank", "moe_ep_rank", "le", "gt"),
    *("is_streaming", "mode", "phase", "stage", "category", "cache_source", "cache_type", "forward_mode"),
    *("forward_overlap", "num_prefill_ranks", "rank_state", "pool", "backend", "modality", "layer"),
    "window",
)
_LABEL = rf'(?:{"|".join(_SAFE_LABELS)})="[\w./@+:-]*"'
_SAFE_LINE = re.compile(
    rf"# (?:HELP|TYPE) sglang:\w+ .*|sglang:\w+(?:\{{(?:{_LABEL},?)*\}})? [\w.+-]+".encode()
)


async def scrape(engine: EngineClient, upstream: Upstream | None) -> bytes:
    """Empty if there is no engine, or it has no such metrics."""
    if upstream is None:
        return b""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            connection = await engine.connect(upstream)
            try:
                found = await connection.ask("/metrics") == 200
                text = await connection.read_start(_MAX_BYTES) if found else b""
            finally:
                engine.release(connection, upstream)
    except OSError:
        return b""
    return await asyncio.to_thread(_safe_lines, text)


def _safe_lines(text: bytes) -> bytes:
    return b"".join(line + b"\n" for line in text.split(b"\n") if _SAFE_LINE.fullmatch(line))
