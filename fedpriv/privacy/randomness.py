"""Cryptographic random streams, for noise, draws and dropout."""

import hashlib
import os
from functools import cached_property
from typing import Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray


class Randomness:
    """An AES-256 keystream. It only moves forward, so no value is ever used twice."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    @classmethod
    def secret(cls) -> Self:
        """Keyed by the operating system. This is the only kind that protects anybody."""
        return cls(os.urandom(32))

    @classmethod
    def seeded(cls, *labels: int | str) -> Self:
        """Repeatable, for studies: anybody who knows the labels can take the noise out."""
        return cls(hashlib.sha256(repr([str(label) for label in labels]).encode()).digest())

    @cached_property
    def _stream(self) -> CipherContext:
        return Cipher(algorithms.AES(self._key), modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> NDArray[np.uint64]:
        """The next `count` uniform 64-bit words."""
        buffer = bytearray(8 * count + 16)
        self._stream.update_into(bytes(8 * count), buffer)
        return np.frombuffer(buffer, np.uint64, count)

    def seed(self) -> int:
        """A seed for another generator, such as the one behind dropout."""
        return int(self.words(1)[0] >> np.uint64(1))

    def permutation(self, count: int) -> NDArray[np.int64]:
        return np.argsort(self.words(count))

    def bernoulli(self, count: int, rate: float) -> NDArray[np.bool_]:
        """Independent coins, whose chance is rounded down to a multiple of 2^-64."""
        if rate >= 1:
            return np.ones(count, np.bool_)
        return self.words(count) < np.uint64(int(rate * 2**64))

    def __reduce__(self) -> str:
        raise TypeError("a copy of a random stream would repeat its noise")
