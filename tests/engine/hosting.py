"""Starts host.py, and looks at what runs below it."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import httpx2
import psutil


@contextlib.contextmanager
def hosted(config, model, prefix=()):
    """The host process, with what it reported as `.ready` and its descendants as `.below`."""
    command = [*prefix, sys.executable, Path(__file__).with_name("host.py"), config.model_dump_json(), model]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as host:
        try:
            line = host.stdout.readline()
            assert line, "the engine did not start"
            host.ready = json.loads(line)
            host.below = psutil.Process(host.pid).children(recursive=True)
            yield host
        finally:
            host.kill()


def chat(url, api_key, **fields):
    body = {
        "model": "m",
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
    } | fields
    headers = {"Authorization": f"Bearer {api_key}"}
    return httpx2.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=90, trust_env=False)


def alive(process):
    try:
        return psutil.Process(getattr(process, "pid", process)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def holds_plaintext(process):
    links = [str(link.readlink()) for link in Path(f"/proc/{process.pid}/fd").iterdir() if link.exists()]
    return "memfd:plaintext" in " ".join(links) + Path(f"/proc/{process.pid}/maps").read_text()
