"""Secure aggregation: vectors go onto an integer ring and get pairwise masks that cancel in a sum.

docs/secure-aggregation.md states the protocol, and what it does and does not withstand.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from fedpriv.errors import FedprivError

# Unsigned, so that NumPy's `+` is addition on the ring.
Encoded = NDArray[np.unsignedinteger[Any]]

_STEPS_PER_SHARE = 2**8  # rounded shares then add up like one rounded Gaussian
_ROUNDING_SHARE = 2**-10  # of the bound, so that covering the rounding costs 0.1% more noise
_NOISE_ROOM = 16  # standard deviations; a Gaussian passes them with probability 1e-57
_EXACT_STEP = 2**-32
_FEWEST_NEIGHBOURS = 32
_BLOCK_BYTES = 2**17  # masks are made and added while this much is in the cache


@dataclass(frozen=True)
class Ring:
    """An integer grid, and a modulus that the members' sum cannot reach. Made of public values."""

    step: float
    bits: int
    limit: float  # the largest absolute value that one member may encode
    share_std: float = 0.0

    @classmethod
    def noised(
        cls,
        *,
        bound: float,
        noise_std: float,
        size: int,
        members: int,
        colluders: int = 0,
        units: int = 1,
    ) -> Self:
        """For vectors that each sum at most `units` contributions of norm at most `bound`.

        The shares of any `members - colluders` members add up to `noise_std` and a little more:
        rounding can move each coordinate of a neighbouring sum by one further step.
        """
        if not 0 <= colluders < members:
            raise FedprivError(f"{members} members cannot withstand {colluders} colluders.")
        if not (0 < bound < math.inf and 0 < noise_std < math.inf):
            raise FedprivError("Secure aggregation needs a positive, finite bound and noise.")
        share_std = noise_std / math.sqrt(members - colluders)
        coarsest = min(share_std / _STEPS_PER_SHARE, bound * _ROUNDING_SHARE / math.sqrt(size))
        step = 2.0 ** math.floor(math.log2(coarsest))
        share_std *= 1 + step * math.sqrt(size) / bound
        limit = 1.01 * bound * max(units, 1)  # a float32 sum can overshoot a little
        reach = (members * (limit + step) + _NOISE_ROOM * share_std * math.sqrt(members)) / step
        if not reach < 2**63:
            raise FedprivError(
                "This sum does not fit secure aggregation's 64 bits: the noise and the clipping "
                "bound are too far apart. Choose a less extreme privacy.epsilon."
            )
        return cls(step, 32 if reach < 2**31 else 64, limit, share_std)

    @classmethod
    def exact(cls, *, members: int, weight: float = 1.0) -> Self:
        """For unclipped vectors with no noise, each already multiplied by at most `weight`."""
        step = _EXACT_STEP * 2.0 ** math.floor(math.log2(weight))
        return cls(step, 64, step * 2**62 / members)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"<u{self.bits // 8}")

    @property
    def _signed(self) -> np.dtype[Any]:
        return np.dtype(f"<i{self.bits // 8}")

    def encode(
        self, values: NDArray[np.floating[Any]], normals: NDArray[np.float64] | None = None
    ) -> Encoded:
        """One member's vector, with its noise share made from secret standard `normals`."""
        if not max(values.max(), -values.min()) <= self.limit:
            raise FedprivError(
                f"An update is not finite or exceeds {self.limit:.3g}, the most that secure "
                "aggregation can add up. Training has diverged: lower training.learning_rate."
            )
        if (normals is None) != (self.share_std == 0):
            raise ValueError("A noised ring needs normals, and an exact ring takes none.")
        # The step is a power of two, so this product is exact; the cast rounds toward zero.
        steps = np.multiply(values, 1 / self.step, dtype=np.float64).astype(self._signed)
        if normals is not None:
            # Coarser floats would skip grid points, and the gaps would show the value.
            if normals.dtype != np.float64 or normals.shape != values.shape:
                raise ValueError("A noise share needs one float64 normal for each value.")
            share = normals * (self.share_std / self.step)
            steps += np.rint(share, out=share).astype(self._signed)
        encoded: Encoded = steps.view(self.dtype)
        return encoded

    def decode(self, total: Encoded) -> NDArray[np.float64]:
        """The sum of the values and noise shares, given every member's masked vector, added up."""
        if total.dtype != self.dtype:
            raise ValueError(f"Expected a sum of {self.dtype}, not {total.dtype}.")
        values: NDArray[np.float64] = total.view(self._signed) * self.step
        return values


class Keyring:
    """One client's private key, and the public keys that it has pinned, by client number."""

    def __init__(self, private: X25519PrivateKey, pinned: Callable[[int], bytes]) -> None:
        self._private = private
        self._public = private.public_key().public_bytes_raw()
        self._pinned = pinned

    @classmethod
    def simulated(cls, secret: bytes, client: int) -> Self:
        """Keys for a simulation, where one process may stand for every client."""
        return cls(_simulated(secret, client)[0], lambda other: _simulated(secret, other)[1])

    def mask(
        self, encoded: Encoded, members: Sequence[int], context: bytes, *, colluders: int = 0
    ) -> Encoded:
        """Masks that cancel only in the sum over all `members`, and only if all gave one `context`.

        Never use a context twice for different values: the difference would lie open.
        """
        keys = sorted(self._pinned(member) for member in members)
        if len(set(keys)) != len(keys) or self._public not in keys:
            raise FedprivError("A member list must name this client, and nobody twice.")
        agreed = hashlib.sha256(f"{encoded.dtype} {encoded.size} {colluders} {len(keys)} ".encode())
        agreed.update(b"".join(keys) + context)
        streams = [
            (np.add if self._public < peer else np.subtract, self._stream(peer, agreed.digest()))
            for peer in _neighbours(keys, keys.index(self._public), colluders)
        ]
        masked = encoded.flatten()
        zeros = memoryview(bytes(_BLOCK_BYTES))
        buffer = bytearray(_BLOCK_BYTES + 16)
        pad = np.frombuffer(buffer, masked.dtype, _BLOCK_BYTES // masked.itemsize)
        for start in range(0, masked.size, pad.size):
            block = masked[start : start + pad.size]
            for apply, stream in streams:
                stream.update_into(zeros[: block.nbytes], buffer)
                apply(block, pad[: block.size], out=block)
        return masked.reshape(encoded.shape)

    def _stream(self, peer: bytes, agreed: bytes) -> Any:
        shared = self._private.exchange(X25519PublicKey.from_public_bytes(peer))
        pair = b"".join(sorted([self._public, peer]))
        key = HKDF(hashes.SHA256(), 32, None, b"fedpriv mask 1" + pair + agreed).derive(shared)
        return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()


def _neighbours(keys: Sequence[bytes], position: int, colluders: int) -> set[bytes]:
    """Everybody in a small group; in a large one, the nearest on a circle.

    A circle on which each is joined to the nearest 2k stays connected when any 2k - 1 are taken
    out (Harary), and masks over a connected graph hide everything but its sum.
    """
    reach = min(max(_FEWEST_NEIGHBOURS // 2, colluders // 2 + 1), len(keys) // 2)
    around = {keys[(position + offset) % len(keys)] for offset in range(-reach, reach + 1)}
    return around - {keys[position]}


@lru_cache(maxsize=2**16)
def _simulated(secret: bytes, client: int) -> tuple[X25519PrivateKey, bytes]:
    seed = HKDF(hashes.SHA256(), 32, None, b"fedpriv simulated key %d" % client).derive(secret)
    private = X25519PrivateKey.from_private_bytes(seed)
    return private, private.public_key().public_bytes_raw()
