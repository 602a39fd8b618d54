"""Named arrays as one flat vector, and back."""

import io
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from flwr.app import Array, ArrayRecord
from numpy.typing import NDArray

from fedpriv.errors import FedprivError

Arrays = dict[str, NDArray[Any]]


def to_arrays(record: ArrayRecord) -> Arrays:
    return {name: _decoded(name, array) for name, array in record.items()}


def named_as(names: Collection[str], record: ArrayRecord) -> Arrays:
    """By name, or else by position: some of Flower's strategies number the arrays anew."""
    arrays = to_arrays(record)
    if len(arrays) != len(names):
        raise FedprivError(f"The model has {len(names)} trainable arrays, not {len(arrays)}.")
    if arrays.keys() == set(names):
        return {name: arrays[name] for name in names}
    return dict(zip(names, arrays.values(), strict=True))


def to_record(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


@dataclass(frozen=True)
class Layout:
    """The floating-point arrays of a model. Integer buffers are never averaged or noised."""

    model: Arrays

    @classmethod
    def of(cls, record: ArrayRecord) -> Self:
        return cls(to_arrays(record))

    @property
    def floats(self) -> Arrays:
        return {name: array for name, array in self.model.items() if array.dtype.kind == "f"}

    @property
    def size(self) -> int:
        return sum(array.size for array in self.floats.values())

    def flatten(self, arrays: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        """Match by name, so that another order cannot move a value to another place."""
        pieces = [np.zeros(0, np.float32)]
        for name, own in self.floats.items():
            array = arrays.get(name)
            if array is None or array.shape != own.shape or array.dtype.kind not in "fiu":
                found = "missing" if array is None else f"{array.dtype} of shape {array.shape}"
                raise FedprivError(f"Array {name!r} should have shape {own.shape}, but is {found}.")
            pieces.append(array.ravel())
        return np.concatenate(pieces)

    def unflatten(self, flat: NDArray[Any]) -> Arrays:
        arrays, start = dict(self.model), 0
        for name, own in self.floats.items():
            arrays[name] = flat[start : start + own.size].reshape(own.shape).astype(own.dtype)
            start += own.size
        return arrays


def _decoded(name: str, array: Array) -> NDArray[Any]:
    """`np.load` would first allocate whatever shape a forged header asks for."""
    try:
        stream = io.BytesIO(array.data)
        np.lib.format.read_magic(stream)
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
        values = np.frombuffer(array.data, dtype, offset=stream.tell())
        return np.array(values.reshape(shape, order="F" if fortran_order else "C"), order="C")
    except Exception as error:  # The header is parsed as Python, which fails in many ways.
        raise FedprivError(f"Array {name!r:.80} is not a NumPy array.") from error
