"""Stands in for SGLang's compiled kernels in the CPU environment, since no CPU build of them is published.

With `torch_native` attention SGLang imports `*_cpu` kernels without calling them, and calls one operator.
"""

import os
import sys

import numpy as np
import torch

if os.environ.get("SGLANG_USE_CPU_ENGINE") != "1":
    raise ImportError("this sgl_kernel is Sealgate's stand-in, for the CPU engine only", name=__name__)

sys.modules["sgl_kernel.mamba"] = sys.modules[__name__]


class _MissingKernel:
    def __init__(self, name):
        self.__name__ = name

    def __call__(self, *_, **__):
        raise NotImplementedError(f"the CPU engine has no kernel {self.__name__}")


def __getattr__(name):
    # SGLang probes for the other names, and takes a native path if it finds them.
    if name.endswith("_cpu"):
        return _MissingKernel(name)
    raise AttributeError(name)


def _rotated(words, bits):
    return words << bits | words >> (32 - bits)


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def murmur_hash32(seeds: torch.Tensor, positions: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """MurmurHash3 of (64-bit seed, position, token) for each row and token: the noise of seeded sampling."""
    seed = seeds.numpy().astype(np.uint64)[:, None]
    state = np.zeros((1, 1), np.uint32)
    for word in (seed, seed >> 32, positions.numpy()[:, None], tokens.numpy()[None, :]):
        scrambled = _rotated(word.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = _rotated(state ^ scrambled, 13) * 5 + 0xE6546B64
    state ^= 16  # the message's length in bytes
    state = (state ^ state >> 16) * 0x85EBCA6B
    state = (state ^ state >> 13) * 0xC2B2AE35
    return torch.from_numpy(state ^ state >> 16)
