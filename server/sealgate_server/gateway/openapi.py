"""The OpenAPI document. The request bodies are the very schemas that the gateway enforces."""

from typing import Any

from fastapi import FastAPI

from sealgate_server.gateway.routes import BODY_SCHEMAS, DEFINITIONS, EMBEDDINGS, ROUTES

NEEDS_KEY: dict[str, Any] = {"security": [{"apiKey": []}]}

_TEXT = {"type": "string"}
_ERROR_FIELDS = {"message": _TEXT, "type": _TEXT, "param": {"type": ["string", "null"]}, "code": _TEXT}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": list(_ERROR_FIELDS), "properties": _ERROR_FIELDS}},
}


def describe(app: FastAPI) -> dict[str, Any]:
    document = app.openapi()
    for path, route in ROUTES.items():
        answers = _json({"type": "object"})
        if route is not EMBEDDINGS:
            answers["text/event-stream"] = {}
        document["paths"][path] = {
            "post": {
                "summary": route.summary,
                "requestBody": {"required": True, "content": _json(BODY_SCHEMAS[path])},
                "responses": {"200": {"description": "As in OpenAI's API", "content": answers}},
                **NEEDS_KEY,
            }
        }
    error = {"description": "An error", "content": _json({"$ref": "#/components/schemas/Error"})}
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"] = {"200": operation["responses"]["200"], "default": error}
    document["components"] = {
        "schemas": {**DEFINITIONS, "Error": _ERROR},
        "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
    }
    return document


def _json(schema: object) -> dict[str, object]:
    return {"application/json": {"schema": schema}}
