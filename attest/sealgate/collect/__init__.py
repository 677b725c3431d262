"""Evidence from this machine: the CPU through configfs-tsm or Azure's vTPM, GPUs through NVML or the SDK."""

from sealgate.collect.hardware import Hardware, LocalHardware

__all__ = ["Hardware", "LocalHardware"]
