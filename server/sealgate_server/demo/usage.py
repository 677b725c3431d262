"""What the running demo offers, for programs and for people."""

import json
import shlex
from pathlib import Path

from sealgate.documents.model import Document

_QUESTION = "What is the capital of France?"


class DemoSummary(Document):
    version: int = 1
    simulated: bool = True
    url: str
    metrics_url: str
    model: str
    api_keys: list[str]
    server_pid: int
    ca_cert: Path
    client_policy: Path
    broker_key: Path
    broker_log: Path
    server_log: Path


def instructions(demo: DemoSummary, command: str) -> str:
    messages = [{"role": "user", "content": _QUESTION}]
    body = json.dumps({"model": demo.model, "messages": messages, "temperature": 0})
    curl = [
        *("curl", "--cacert", str(demo.ca_cert), f"{demo.url}/v1/chat/completions"),
        *("-H", f"Authorization: Bearer {demo.api_keys[0]}", "-H", "Content-Type: application/json"),
        *("-d", body),
    ]
    audit = [
        *(command, "audit", "verify", str(demo.broker_log), str(demo.server_log)),
        *("--key", str(demo.broker_key), "--allow-simulated"),
    ]
    verify = [command, "verify", demo.url, "--policy", str(demo.client_policy), "--fresh"]
    return f"""\
Ready. In another terminal:

{shlex.join(curl)}

Or in Python, with the `openai` package. This verifies the server before it sends anything:

import openai
from sealgate.client import VerifyingClient
client = openai.OpenAI(base_url="{demo.url}/v1", api_key="{demo.api_keys[0]}",
                       http_client=VerifyingClient(policy={str(demo.client_policy)!r}))
stream = client.chat.completions.create(model={demo.model!r}, stream=True, temperature=0,
                                        messages={messages!r})
print("".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices))

Metrics: {demo.metrics_url}/metrics
See what the server proves:

{shlex.join(verify)}

Check the audit logs:

{shlex.join(audit)}
"""
