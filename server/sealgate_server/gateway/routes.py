"""The routes that reach the engine."""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from sealgate_server.gateway import schemas


@dataclass(frozen=True, eq=False)
class Route:
    path: str
    summary: str
    schema: TypeAdapter[Any]


CHAT = Route("/v1/chat/completions", "Create a chat completion", TypeAdapter(schemas.ChatRequest))
COMPLETIONS = Route("/v1/completions", "Create a completion", TypeAdapter(schemas.CompletionRequest))
EMBEDDINGS = Route("/v1/embeddings", "Create embeddings", TypeAdapter(schemas.EmbeddingRequest))
RESPONSES = Route("/v1/responses", "Create a response", TypeAdapter(schemas.ResponsesRequest))

ROUTES = {route.path: route for route in (CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES)}

# Each route's JSON Schema, and the definitions that those refer to, as OpenAPI wants them.
_references, _shared = TypeAdapter.json_schemas(
    [(path, "validation", route.schema) for path, route in ROUTES.items()],
    ref_template="#/components/schemas/{model}",
)
BODY_SCHEMAS = {path: reference for (path, _), reference in _references.items()}
DEFINITIONS: dict[str, Any] = _shared["$defs"]
