"""Numbers as integers modulo 2**64. A secret is the sum of one such integer at each party.

Adding shares, and multiplying one by a public integer, need no communication. A product of two
encoded numbers has twice the fraction bits until it is rescaled, and must stay below 2**18.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

FRACTION_BITS = 22
ONE = 1 << FRACTION_BITS

Ring = NDArray[np.int64]
Floats = NDArray[np.float64]


def encode(values: ArrayLike) -> Ring:
    return np.asarray(np.rint(np.multiply(values, ONE)), dtype=np.int64)


def decode(values: Ring) -> Floats:
    return values / ONE
