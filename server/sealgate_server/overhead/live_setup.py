"""A server's own set-up, gathered in the same way by `serve` and by `baseline`."""

import asyncio
import hashlib
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress

from sealgate import __version__
from sealgate.documents.files import MAX_TEXT_BYTES
from sealgate.errors import InputError
from sealgate_server.config.engine import EngineConfig, EngineSettings
from sealgate_server.engine import Engine, settings
from sealgate_server.overhead.live_probes import NO_HOME, ProbeRun
from sealgate_server.overhead.setup import CcState, Setting, Setup, shape_digest
from sealgate_server.status import Status

_LONGEST_SETTING = 4096


class Survey:
    """Create it just before the engine starts, and always `close` it."""

    def __init__(self, config: EngineConfig, *, confidential_gpus: bool) -> None:
        self._config, self._confidential_gpus = config, confidential_gpus
        self._shape: str | None = None
        self._probes = ProbeRun(config, confidential_gpus=confidential_gpus)

    async def read_model(self, descriptors: Mapping[str, int]) -> None:
        if (descriptor := descriptors.get("config.json")) is not None:
            config_json = os.pread(descriptor, min(os.fstat(descriptor).st_size, MAX_TEXT_BYTES), 0)
            with suppress(InputError):  # that is for the engine to refuse
                self._shape = await asyncio.to_thread(guarded_shape, config_json)

    async def finish(self, engine: Engine, status: Status) -> Setup:
        """Once the engine has passed its self-test, and before it gets requests."""
        config = self._config
        known = Setup(
            cc=self._cc_state(status),
            model=status.served_name,
            model_digest=status.model_digest or None,
            model_shape=self._shape,
            sealgate_version=__version__,
        )
        if config.url is not None:
            return known  # that engine runs where and how it likes
        gpus, driver = await asyncio.to_thread(gpu_inventory) if config.device == "cuda" else ((), None)
        found = {
            "gpus": gpus,
            "driver": driver,
            "engine": "sglang",
            "engine_version": engine.version,
            "engine_settings": _engine_settings(config),
            "adaptations": engine.adaptations | self._adaptations_by_environment(),
            "probes": await self._probes.timings(),
        }
        return known.model_copy(update=found)

    def close(self) -> None:
        self._probes.close()

    def _cc_state(self, status: Status) -> CcState:
        if status.is_baseline:
            return "off" if self._config.url is None else "unknown"
        if status.simulated:
            return "simulated"
        protected = bool(status.gpu_modes) and set(status.gpu_modes) <= {"on", "protected-pcie"}
        return "on" if self._config.url is None and (protected or self._config.device == "cpu") else "unknown"

    def _adaptations_by_environment(self) -> dict[str, bool]:
        """No route of SGLang's shows these two, so they follow from the variables that force them."""
        variables = settings.environment(self._config, NO_HOME, confidential_gpus=self._confidential_gpus)
        return {
            "pageable_memory": variables.get("SGLANG_FORCE_CONFIDENTIAL_COMPUTE") == "1",
            "autotuner_global_timer": variables.get("FLASHINFER_AUTOTUNE_TIMER") == "globaltimer",
        }


def guarded_shape(config_json: bytes) -> str:
    """Equal for equal shapes. A config has few likely values, so each guess at one is made costly."""
    plain = shape_digest(config_json).encode()
    slow = hashlib.scrypt(plain, salt=b"sealgate model shape v1", n=1 << 15, r=8, p=1, maxmem=1 << 26)
    return "sha256:" + hashlib.sha256(slow).hexdigest()


def gpu_inventory() -> tuple[tuple[str, ...] | None, str | None]:
    """The GPUs' names and the driver's version, or None for each if NVML does not tell."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return tuple(map(pynvml.nvmlDeviceGetName, handles)), pynvml.nvmlSystemGetDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None, None


def _engine_settings(config: EngineConfig) -> dict[str, Setting]:
    """As the operator gave them. What SGLang makes of them would tell of the model's config."""
    bear_on_speed = EngineSettings.model_fields.keys() - {"wedged_after"}
    given: dict[str, Setting] = config.model_dump(include=bear_on_speed, exclude_none=True)
    if extra := shlex.join(config.extra_args):
        too_long = len(extra) > _LONGEST_SETTING
        given["extra_args"] = "sha256:" + hashlib.sha256(extra.encode()).hexdigest() if too_long else extra
    return given
