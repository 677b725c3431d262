"""The OpenAPI document. The request bodies are the very schemas that the gateway enforces."""

from typing import Any

from fastapi import FastAPI

from sealgate.protocol import ehbp, receipt
from sealgate_server.gateway.routes import BODY_SCHEMAS, DEFINITIONS, EMBEDDINGS, ROUTES
from sealgate_server.gateway.well_known import ATTESTATION_ROUTE

NEEDS_KEY: dict[str, Any] = {"security": [{"apiKey": []}]}

_TEXT = {"type": "string"}
_ERROR_FIELDS = {"message": _TEXT, "type": _TEXT, "param": {"type": ["string", "null"]}, "code": _TEXT}
_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": list(_ERROR_FIELDS), "properties": _ERROR_FIELDS}},
}
_ERROR_REFERENCE = {"$ref": "#/components/schemas/Error"}
_HEX_32 = {"type": "string", "pattern": "^[0-9a-fA-F]{64}$"}
_PROOF_PARAMETERS = [
    {"in": "header", "name": name, "description": description, "schema": _HEX_32}
    for name, description in (
        (receipt.SALT_HEADER, "Random. Asks for a signed receipt."),
        (ehbp.KEY_HEADER, "Says that the body is encrypted with EHBP. The answer then is too."),
    )
]
_PROOF_HEADERS = {
    receipt.RECEIPT_HEADER: {"description": "If asked for. In a stream it is a comment.", "schema": _TEXT},
    ehbp.NONCE_HEADER: {"description": "Says that the body is encrypted with EHBP.", "schema": _HEX_32},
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
                "parameters": _PROOF_PARAMETERS,
                "requestBody": {"required": True, "content": _json(BODY_SCHEMAS[path])},
                "responses": {
                    "200": {
                        "description": "As in OpenAI's API",
                        "headers": _PROOF_HEADERS,
                        "content": answers,
                    },
                    str(ehbp.STALE_KEY_STATUS): {
                        "description": "The body is encrypted to another key",
                        "content": {"application/problem+json": {"schema": _ERROR_REFERENCE}},
                    },
                },
                **NEEDS_KEY,
            }
        }
    nonce = {"in": "query", "name": "nonce", "description": "Random. Adds `fresh`.", "schema": _HEX_32}
    document["paths"][ATTESTATION_ROUTE] = _get(
        "The evidence bundle and grant", _json({"type": "object"}), nonce
    )
    document["paths"][ehbp.KEYS_ROUTE] = _get("The key for encrypted bodies", {ehbp.KEYS_MEDIA_TYPE: {}})
    error = {"description": "An error", "content": _json(_ERROR_REFERENCE)}
    for operations in document["paths"].values():
        for operation in operations.values():
            if operation is not operations.get("post"):
                operation["responses"].pop("422", None)  # FastAPI's own, which no route here gives
            operation["responses"]["default"] = error
    document["components"] = {
        "schemas": {**DEFINITIONS, "Error": _ERROR},
        "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
    }
    return document


def _get(summary: str, content: object, *parameters: object) -> dict[str, object]:
    responses = {"200": {"description": summary, "content": content}}
    return {"get": {"summary": summary, "parameters": list(parameters), "responses": responses}}


def _json(schema: object) -> dict[str, object]:
    return {"application/json": {"schema": schema}}
