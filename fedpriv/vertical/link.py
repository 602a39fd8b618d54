"""One mutual-TLS connection between the parties, carrying named messages for many threads."""

import contextlib
import json
import socket
import ssl
import struct
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from cryptography import x509
from pydantic import Field, TypeAdapter, ValidationError

from fedpriv.deployment.certificates import load_certificate, tls_context
from fedpriv.errors import FedprivError
from fedpriv.vertical.fixed_point import Ring

Token = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]

_HEADER = struct.Struct("<HI")
_PIECE = 1 << 18
_HANDSHAKE_SECONDS = 10.0
_ALIVE, _DONE, _FAILED = "link:alive", "link:done", "link:failed"


@dataclass(frozen=True)
class Credentials:
    certificate: Path
    key: Path
    peer_certificate: Path
    peer_name: str

    def __reduce__(self) -> tuple[Any, ...]:
        """Paths travel to the child process as text, since it may run an older Python."""
        paths = self.certificate, self.key, self.peer_certificate
        return Credentials.of, (*map(str, paths), self.peer_name)

    @staticmethod
    def of(certificate: str, key: str, peer_certificate: str, peer_name: str) -> "Credentials":
        return Credentials(Path(certificate), Path(key), Path(peer_certificate), peer_name)

    def context(self, *, server: bool) -> ssl.SSLContext:
        context = tls_context(
            server=server,
            certificate=self.certificate,
            key=self.key,
            authority=self.peer_certificate,
        )
        # The peer's very certificate is pinned, which is stricter than any authority and name.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.check_hostname = False
        return context


class Link:
    """Messages under one name arrive in order. A lost peer makes every call raise."""

    def __init__(
        self, wire: socket.socket, credentials: Credentials, *, server: bool, timeout: float
    ) -> None:
        self.peer_name = credentials.peer_name
        self._wire, self._timeout = wire, timeout
        self._bytes_sent = self._bytes_received = 0
        # An SSLSocket cannot be read and written by two threads at once, so TLS runs in memory.
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = credentials.context(server=server).wrap_bio(
            self._incoming, self._outgoing, server_side=server
        )
        self._tls_lock, self._send_lock = threading.Lock(), threading.RLock()
        self._arrived = threading.Condition()
        self._inbox: defaultdict[str, deque[bytes]] = defaultdict(deque)
        self._lost: str | None = None
        self._closing = threading.Event()

        wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wire.settimeout(min(timeout, _HANDSHAKE_SECONDS))
        self._shake_hands(credentials.peer_certificate)
        wire.settimeout(timeout)
        self._reader = threading.Thread(target=self._read_messages, daemon=True)
        self._reader.start()
        threading.Thread(target=self._keep_alive, daemon=True).start()

    @property
    def traffic(self) -> int:
        """Bytes on the wire so far, in both directions."""
        return self._bytes_sent + self._bytes_received

    def send(self, name: str, content: bytes = b"") -> None:
        key = name.encode()
        frame = memoryview(_HEADER.pack(len(key), len(content)) + key + content)
        try:
            with self._send_lock:
                for start in range(0, len(frame), _PIECE):
                    with self._tls_lock:
                        self._tls.write(frame[start : start + _PIECE])
                    self._flush()
        except OSError:
            self._reader.join(self._timeout)  # The reader may be about to learn the reason.
            raise FedprivError(self._lost or f"Cannot send to {self.peer_name}.") from None

    def receive(self, name: str) -> bytes:
        with self._arrived:
            self._arrived.wait_for(lambda: name in self._inbox or self._lost)
            if name not in self._inbox:
                raise FedprivError(self._lost)
            content = self._inbox[name].popleft()
            if not self._inbox[name]:
                del self._inbox[name]
            return content

    def receive_ring(self, name: str, like: Ring) -> Ring:
        if len(content := self.receive(name)) != like.nbytes:
            raise self._malformed(name)
        return np.frombuffer(content, np.int64).reshape(like.shape)

    def exchange(self, name: str, value: Any, kind: Any = None) -> Any:
        """Give the peer a JSON value, and return its own: of this `kind`, or of the same type."""
        self.send(name, json.dumps(value).encode())
        try:
            return TypeAdapter(kind or type(value)).validate_json(self.receive(name), strict=True)
        except ValidationError:
            raise self._malformed(name) from None

    def close(self, *, failed: bool = False) -> None:
        """Say goodbye. After a success this returns only if the peer has succeeded too."""
        try:
            with self._send_lock:
                self._closing.set()
                self.send(_FAILED if failed else _DONE)
            if not failed:
                self.receive(_DONE)
            # Closing with bytes unread resets the connection, and may lose our last words.
            self._reader.join(1)
        finally:
            self._wire.close()

    def _malformed(self, name: str) -> FedprivError:
        return FedprivError(
            f"{self.peer_name} sent a malformed {name!r}. Install the same fedpriv at both."
        )

    def _shake_hands(self, pinned: Path) -> None:
        self._complete(self._tls.do_handshake)
        shown = x509.load_der_x509_certificate(self._tls.getpeercert(binary_form=True) or b"")
        if shown != load_certificate(pinned):
            raise ssl.SSLCertVerificationError("it showed another certificate")
        # In TLS 1.3 a client learns only from the first data whether it was accepted.
        self._tls.write(b"!")
        self._complete(lambda: self._tls.read(1))

    def _complete(self, operation: Callable[[], object]) -> None:
        while True:
            try:
                operation()
                return
            except ssl.SSLWantReadError:
                pass
            finally:
                # A peer that has hung up may have said why, and a failed send would hide that.
                with contextlib.suppress(ConnectionError):
                    self._flush()
            self._incoming.write(self._from_wire())

    def _flush(self) -> None:
        with self._tls_lock:
            encrypted = self._outgoing.read()
        self._wire.sendall(encrypted)
        self._bytes_sent += len(encrypted)

    def _from_wire(self) -> bytes:
        if not (encrypted := self._wire.recv(_PIECE)):
            raise ConnectionResetError("the connection was closed")
        self._bytes_received += len(encrypted)
        return encrypted

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            try:
                with self._tls_lock:
                    parts.append(self._tls.read(min(size, _PIECE)))
            except ssl.SSLWantReadError:
                encrypted = self._from_wire()
                with self._tls_lock:
                    self._incoming.write(encrypted)
                continue
            if not parts[-1]:
                raise ConnectionResetError("the connection was closed")
            size -= len(parts[-1])
        return b"".join(parts)

    def _read_messages(self) -> None:
        name = ""
        try:
            while name not in (_DONE, _FAILED):
                name_size, size = _HEADER.unpack(self._read(_HEADER.size))
                name, content = self._read(name_size).decode(errors="replace"), self._read(size)
                if name != _ALIVE:
                    with self._arrived:
                        self._inbox[name].append(content)
                        self._arrived.notify_all()
            lost = f"{self.peer_name} stopped the job. Its own output says why."
        except TimeoutError:
            lost = f"{self.peer_name} has been silent for {self._timeout:g} s."
        except OSError:
            lost = f"The connection to {self.peer_name} was lost before the job ended."
        with self._arrived:
            self._lost = lost
            self._arrived.notify_all()

    def _keep_alive(self) -> None:
        with contextlib.suppress(FedprivError):
            while not self._closing.wait(self._timeout / 5):
                with self._send_lock:
                    if not self._closing.is_set():
                        self.send(_ALIVE)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise FedprivError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. If the job's address is "
            "not this machine's own, as behind a router, give the local one with --address."
        ) from None


def accept(
    listener: socket.socket, credentials: Credentials, timeout: float, note: Callable[[str], None]
) -> Link:
    """Wait for the peer. A stranger's connection, such as a port scan, does not end the wait."""
    deadline, refusal = time.monotonic() + timeout, ""
    with listener, contextlib.suppress(TimeoutError):
        while (left := deadline - time.monotonic()) > 0:
            listener.settimeout(left)
            wire, address = listener.accept()
            try:
                return Link(wire, credentials, server=True, timeout=timeout)
            except OSError as error:
                wire.close()
                refusal = f" A connection from {address[0]} failed. {_explain(error, credentials)}"
                note(refusal.strip())
    raise FedprivError(f"{credentials.peer_name} did not connect within {timeout:g} s.{refusal}")


def connect(address: tuple[str, int], credentials: Credentials, timeout: float) -> Link:
    """Call the peer until it listens."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            with contextlib.ExitStack() as unless_linked:
                wire = socket.create_connection(address, min(timeout, _HANDSHAKE_SECONDS))
                link = Link(
                    unless_linked.enter_context(wire), credentials, server=False, timeout=timeout
                )
                unless_linked.pop_all()
                return link
        except ssl.SSLError as error:
            raise FedprivError(_explain(error, credentials)) from None
        except OSError as error:
            if time.monotonic() > deadline:
                raise FedprivError(
                    f"{credentials.peer_name} did not answer at {address[0]}, port {address[1]}, "
                    f"within {timeout:g} s ({error.strerror or error}). Is its command running?"
                ) from None
        time.sleep(0.2)


def _explain(error: OSError, credentials: Credentials) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = getattr(error, "verify_message", "it is another one")
        return (
            f"The peer's certificate is refused ({reason}): it must be "
            f"{credentials.peer_certificate}. Compare fingerprints with {credentials.peer_name}."
        )
    if "ALERT" in str(error):
        return (
            f"The peer refused our certificate, {credentials.certificate}. "
            f"Check that {credentials.peer_name} has a copy of it, and that it has not expired."
        )
    return f"The peer did not complete a TLS handshake ({error})."
