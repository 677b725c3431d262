"""Evidence from this machine: the CPU through configfs-tsm, the GPUs through NVML."""

from sealgate.collect.hardware import Hardware, LocalHardware

__all__ = ["Hardware", "LocalHardware"]
