"""Computation on additive shares, by SPU's CHEETAH protocol. Both parties make the same calls."""

import hashlib
import json
import operator
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import spu
from numpy.typing import NDArray
from spu.utils import frontend

from fedpriv.errors import FedprivError
from fedpriv.vertical.fixed_point import FRACTION_BITS, ONE, Floats, Ring, encode
from fedpriv.vertical.link import Link

jax.config.update("jax_enable_x64", True)

# Below these sizes, setting up the more economical method costs more than it saves.
_COMPARISONS_FOR_FERRET = 40_000
_MULTIPLICATIONS_FOR_PACKING = 1_500_000
_SMALL_PRODUCT = 65_536

Shape = tuple[int, ...]


class _Channel(spu.link.IChannel):  # type: ignore[misc]
    """SPU's transport, over our link. SPU looks its methods up by their C++ names."""

    def __init__(self, link: Link, on_lost: Callable[[FedprivError], None]) -> None:
        super().__init__()
        self._link, self._on_lost = link, on_lost

    def _guarded(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return method(*arguments)
        except FedprivError as error:
            self._on_lost(error)  # An exception in one of SPU's threads would abort the process.
            raise

    def Send(self, key: str, content: bytes) -> None:
        self._guarded(self._link.send, key, content)

    def Recv(self, key: str) -> Any:
        return self._guarded(self._link.receive, key)

    def _ignore(self, *_: Any) -> None:
        """The link is connected already, and does its own flow control."""

    SendAsync = SendAsyncThrottled = Send
    TestSend = TestRecv = SetThrottleWindowSize = SetChunkParallelSendSize = _ignore
    WaitLinkTaskFinish = Abort = _ignore


class Session:
    """A party's end of the link, as SPU and its set intersection need it."""

    def __init__(self, link: Link, rank: int, on_lost: Callable[[FedprivError], None]) -> None:
        self.link, self.rank = link, rank
        options = spu.libspu.logging.LogOptions()
        options.enable_console_logger, options.system_log_path = False, os.devnull
        spu.libspu.logging.setup_logging(options)
        description = spu.link.Desc()
        for name in ("first", "second"):
            description.add_party(name, name)
        self._channel = _Channel(link, on_lost)  # SPU keeps no reference to the Python half.
        channels = [self._channel if other != rank else None for other in (0, 1)]
        self.context = spu.link.create_with_channels(description, rank, channels)


class _Lane:
    """One SPU runtime, for use by one thread."""

    def __init__(self, session: Session, name: str, **cheetah: Any) -> None:
        self._session, self._name = session, name
        settings = {
            "protocol": "CHEETAH",
            "field": "FM64",
            "fxp_fraction_bits": FRACTION_BITS,
            # The default is the number of cores, and parties that differ in it would hang.
            "max_concurrency": 1,
            "experimental_enable_colocated_optimization": True,
            "cheetah_2pc_config": cheetah,
        }
        config = spu.RuntimeConfig()
        if not config.ParseFromJsonString(json.dumps(settings)):
            raise RuntimeError("SPU refused its settings")
        self.io = spu.Io(2, config)
        self._runtime = spu.Runtime(session.context.spawn(), config)
        self._programs: dict[tuple[object, ...], Any] = {}

    def run(self, function: Callable[..., Any], types: Sequence[Any], inputs: list[Any]) -> Ring:
        if (key := (function, *types)) not in self._programs:
            self._programs[key] = self._compile(function, types)
        program = self._programs[key]
        for name, value in zip(program.input_names, inputs, strict=True):
            self._runtime.set_var(name, value)
        self._runtime.run(program)
        meta, output = self._runtime.get_var_meta("out"), self._runtime.get_var("out")
        if "AShr" not in meta.storage_type:
            raise RuntimeError(f"{function.__name__} gave {meta.storage_type}, not additive shares")
        content = bytearray()
        for serialized in output.share_chunks:
            chunk = spu.ValueChunk()
            chunk.ParseFromString(serialized)
            content += chunk.content
        return np.frombuffer(content, np.int64).reshape(meta.shape.dims)

    def as_share(self, values: NDArray[Any]) -> Any:
        share = self.io.make_shares(np.zeros_like(values), spu.Visibility.VIS_SECRET)[0]
        chunk = spu.ValueChunk()
        chunk.total_bytes, chunk.content = values.nbytes, values.tobytes()
        share.share_chunks = [chunk.SerializeToString()]
        return share

    def as_public(self, values: NDArray[Any]) -> Any:
        return self.io.make_shares(values, spu.Visibility.VIS_PUBLIC)[0]

    def as_private(self, values: Ring, owner: int) -> Any:
        """An input that stays with its owner. The other party passes zeros of that shape."""
        return self.io.make_shares(values, spu.Visibility.VIS_SECRET, owner)[self._session.rank]

    def _compile(self, function: Callable[..., Any], types: Sequence[Any]) -> Any:
        visibility = spu.Visibility
        program, _ = frontend.compile(
            frontend.Kind.JAX,
            function,
            types,
            {},
            [f"in{position}" for position in range(len(types))],
            # Here only constants are scalars.
            [visibility.VIS_SECRET if kind.shape else visibility.VIS_PUBLIC for kind in types],
            lambda _: ["out"],
            # That rewrite swaps oblivious transfers for multiplications twenty times the size.
            copts=spu.CompilerOptions(disable_select_optimization=True),
        )
        # Programs that differ in a constant would run to the end, and give garbage.
        digest = hashlib.sha256(program.code).hexdigest()
        if self._session.link.exchange(f"program:{self._name}", digest) != digest:
            raise FedprivError(
                "The parties compiled different programs. Install the same versions of "
                "fedpriv, spu and jax at both."
            )
        return program


class Engine:
    """The estimates of the work ahead choose between methods, and so affect only the speed."""

    def __init__(self, session: Session, *, comparisons: int, multiplications: int) -> None:
        self.link, self.rank = session.link, session.rank
        transfers = "EMP_Ferret" if comparisons > _COMPARISONS_FOR_FERRET else "YACL_Softspoken"
        self._packing_pays = multiplications > _MULTIPLICATIONS_FOR_PACKING
        self._online = _Lane(session, "online", ot_kind=transfers)
        self._packed = _Lane(session, "packed"), ThreadPoolExecutor(1)
        self._unpacked = _Lane(session, "unpacked", disable_matmul_pack=True), ThreadPoolExecutor(1)

    def run(self, function: Callable[..., Any], *shares: Ring) -> Ring:
        """Shares of the result of a JAX function of secret integers."""
        inputs = [self._online.as_share(share) for share in shares]
        return self._online.run(function, _types(*shares), inputs)

    def rescale(self, product: Ring) -> Ring:
        """Divide by ONE. SPU truncates a fixed-point product far more cheaply than it shifts."""
        as_fixed_point = product.view(np.float64)  # Only the type's name changes, not a bit.
        # An input, because SPU widens so small a constant, and the product would overflow.
        last_bit = np.array(1 / ONE)
        inputs = [self._online.as_share(as_fixed_point), self._online.as_public(last_bit)]
        return self._online.run(operator.mul, _types(as_fixed_point, last_bit), inputs)

    def open(self, share: Ring, *, to: int) -> Ring | None:
        """The secret at the party `to`, and None at the other."""
        if self.rank != to:
            self.link.send("open", share.tobytes())
            return None
        return share + self.link.receive_ring("open", share)

    def multiply_ahead(self, matrix: Ring, masks: Ring, owner: int) -> Future[Ring]:
        """Shares of the owner's matrix times the other's masks, worked out in the background."""
        # Packing a result into fewer ciphertexts is slowest for long sums, and saves least there
        # when the product is small.
        rows, terms = matrix.shape
        small = terms > rows and matrix.size * masks.shape[1] <= _SMALL_PRODUCT
        lane, thread = self._packed if self._packing_pays and not small else self._unpacked

        def multiply() -> Ring:
            inputs = [lane.as_private(matrix, owner), lane.as_private(masks, 1 - owner)]
            return lane.run(operator.matmul, _types(matrix, masks), inputs)

        return thread.submit(multiply)


def _types(*arrays: NDArray[Any]) -> list[Any]:
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


class Matrices:
    """A private matrix at each party, to be multiplied by secret vectors `uses` times.

    Beaver's method: the party that does not own a matrix M draws one uniform mask v for each use,
    and CHEETAH gives both parties shares of M v, for all uses in a single encrypted product. To
    use M on a secret x, that party sends its share minus v. The owner thus holds x - v, which
    says nothing about x, and adds M (x - v) to its share of M v.
    """

    def __init__(self, engine: Engine, own: Floats, shapes: Sequence[Shape], uses: int) -> None:
        self._engine, self._matrix, self._used = engine, encode(own), 0
        width = shapes[1 - engine.rank][1]
        self._masks = np.frombuffer(os.urandom(8 * width * uses), np.int64).reshape(width, uses)
        self._masked_products = []
        for owner, shape in enumerate(shapes):
            if owner == engine.rank:
                inputs = self._matrix, np.zeros((shape[1], uses), np.int64)
            else:
                inputs = np.zeros(shape, np.int64), self._masks
            self._masked_products.append(engine.multiply_ahead(*inputs, owner))

    def times(self, vectors: Sequence[Ring]) -> list[Ring]:
        """Shares of each party's matrix times its entry of `vectors`, not yet rescaled."""
        link, rank, use = self._engine.link, self._engine.rank, self._used
        self._used += 1
        link.send("masked", (vectors[1 - rank] - self._masks[:, use]).tobytes())
        masked = vectors[rank] + link.receive_ring("masked", vectors[rank])
        products = [ahead.result()[:, use] for ahead in self._masked_products]
        products[rank] = products[rank] + self._matrix @ masked
        return products
