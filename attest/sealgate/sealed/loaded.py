"""A model's plaintext, in files that exist only in memory."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Self

from sealgate.errors import SealgateError
from sealgate.sealed import memfd


class UnsealedModel:
    """Owns the plaintext. Its memory is freed once this and every other holder have closed it."""

    def __init__(self, descriptors: dict[str, int]) -> None:
        self._descriptors = descriptors

    @property
    def descriptors(self) -> Mapping[str, int]:
        """Each relative path's sealed memfd. Empty after `close`."""
        return MappingProxyType(self._descriptors)

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def filling(paths: Sequence[str]) -> Iterator[UnsealedModel]:
    """Empty files. They are frozen when the block ends, or freed if it fails."""
    descriptors: dict[str, int] = {}
    model = UnsealedModel(descriptors)
    try:
        for path in paths:
            descriptors[path] = memfd.create()
        yield model
        for descriptor in descriptors.values():
            memfd.freeze(descriptor)
    except BaseException as error:
        model.close()
        if isinstance(error, OSError):
            raise SealgateError(f"cannot keep the unsealed model in memory: {error.strerror}") from None
        raise
