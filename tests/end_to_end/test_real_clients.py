"""Other people's clients, unchanged, through the gateway to real SGLang.

LangChain needs an engine with a tool parser, so its test is in tests/engine/test_real_sglang.py.
"""

import json
from typing import Literal

import openai
import pydantic
import pytest

from sealgate.client import VerifyingClient
from sealgate.protocol.receipt import load_receipt
from tests.support import needs
from tests.support.cli import sealgate_json
from tests.support.clients import client_settings, node_clients, run_client
from tests.support.sglang import small_model, use_engine_cache

pytestmark = [pytest.mark.sglang, pytest.mark.timeout(900)]

QUESTION = "What is the capital of France?"
ASK = {"model": "smol", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0}

NODE = """
import OpenAI from "openai";
const client = new OpenAI({ maxRetries: 0 });
const question = process.argv[1], model = (await client.models.list()).data[0].id;
const ask = { model, messages: [{ role: "user", content: question }], temperature: 0, max_tokens: 10 };
const chat = await client.chat.completions.stream(ask).finalContent();
const stream = client.responses.stream({ model, input: question, temperature: 0, max_output_tokens: 10 });
let response = "";
for await (const event of stream) if (event.type === "response.output_text.delta") response += event.delta;
const error = await client.chat.completions.create({ ...ask, model: "other" }).catch((error) => error);
console.log(JSON.stringify({ chat, response, error: [error.constructor.name, error.code] }));
"""


@pytest.fixture
def settings(real_demo):
    return client_settings(real_demo.url, real_demo.api_keys[0], real_demo.ca_cert)


def test_openai_for_python(real_demo):
    class Answer(pydantic.BaseModel):
        city: Literal["Paris"]

    client = real_demo.client
    parsed = client.chat.completions.parse(**ASK, response_format=Answer, max_tokens=40)
    assert parsed.choices[0].message.parsed == Answer(city="Paris")
    two = client.chat.completions.create(**ASK, n=2, logprobs=True, top_logprobs=3, stop=" is", max_tokens=10)
    assert [choice.finish_reason for choice in two.choices] == ["stop", "stop"]
    assert len(two.choices[1].logprobs.content[0].top_logprobs) == 3
    response = client.responses.create(model="smol", input=QUESTION, temperature=0, max_output_tokens=10)
    assert "Paris" in response.output_text


def test_the_verifying_client_with_ehbp_keeps_receipts_that_lead_to_the_grant(real_demo, tmp_path):
    policy = real_demo.client_policy
    http = VerifyingClient(policy=policy, ehbp=True, ca_cert=real_demo.ca_cert, receipts=tmp_path)
    with openai.OpenAI(
        base_url=f"{real_demo.url}/v1", api_key=real_demo.api_keys[0], http_client=http, max_retries=0
    ) as client:
        whole = client.chat.completions.create(**ASK, max_tokens=10)
        chunks = client.chat.completions.create(**ASK, max_tokens=10, stream=True)
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        events = client.responses.create(
            model="smol", input=QUESTION, temperature=0, max_output_tokens=10, stream=True
        )
        assert "Paris" in list(events)[-1].response.output_text
    assert b"Paris" in load_receipt(tmp_path / f"{whole._request_id}.json").response
    logs = "--logs", real_demo.broker_log
    code, found = sealgate_json("receipt", "verify", tmp_path, "--policy", policy, *logs)
    assert code == 0, found
    assert [bool(each["decision"]) for each in found["receipts"]] == [True] * 3


def test_openai_for_node(settings):
    command = (needs.program("node"), "--input-type=module", "--eval", NODE, QUESTION)
    said = json.loads(run_client(*command, cwd=node_clients(), **settings))
    assert "Paris" in said["chat"]
    assert "Paris" in said["response"]
    assert said["error"] == ["NotFoundError", "model_not_found"]


def test_sglangs_benchmark_client(real_demo, settings, tmp_path):
    run_client(
        *(use_engine_cache(), "-m", "sglang.benchmark.server_traffic", "--backend=sglang-oai-chat"),
        *(f"--base-url={real_demo.url}", f"--tokenizer={small_model()}", "--dataset-name=random-ids"),
        *("--num-prompts=4", "--random-input-len=16", "--random-output-len=6", "--random-range-ratio=1"),
        "--output-file=result.jsonl",
        cwd=tmp_path,
        HF_HUB_OFFLINE="1",
        **settings,
    )
    result = json.loads((tmp_path / "result.jsonl").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (4, 24)
    assert result["mean_ttft_ms"] > 0
