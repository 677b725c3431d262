"""SGLang on the plain small model, started by its own command and with no part of Sealgate."""

import os
import signal
import time
from contextlib import contextmanager, suppress

import httpx2

from tests.support.gateway import eventually
from tests.support.ports import free_ports
from tests.support.running import process
from tests.support.sglang import small_model, use_engine_cache


@contextmanager
def stock_sglang(folder):
    """Yields its URL."""
    (port,) = free_ports(1)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "SGLANG_USE_CPU_ENGINE": "1",
        "TORCHDYNAMO_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
    }
    arguments = (
        *("serve", f"--model-path={small_model()}", "--host=127.0.0.1", f"--port={port}"),
        *("--device=cpu", "--attention-backend=torch_native", "--max-total-tokens=8192", "--sleep-on-idle"),
    )
    command, output, url = (
        [use_engine_cache().with_name("sglang")],
        folder / "out",
        f"http://127.0.0.1:{port}",
    )
    with process(*arguments, command=command, output=output, env=environment) as engine:

        def ready():
            assert engine.poll() is None, output.read_text()
            time.sleep(0.5)
            with suppress(httpx2.TransportError):
                return httpx2.get(f"{url}/ready", trust_env=False).is_success

        try:
            eventually(ready, 400)
            yield url
        finally:
            os.killpg(engine.pid, signal.SIGKILL)
