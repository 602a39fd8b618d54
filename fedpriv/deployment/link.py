"""A site's connection: outward only, to one server, and taken up again whenever it breaks."""

import io
import logging
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message

from fedpriv.deployment.federation import Federation, printable
from fedpriv.errors import FedprivError
from fedpriv.flower.internals import ACTIVATE, HEARTBEAT, PUSH, Fleet

log = logging.getLogger(__name__)

_NO_RUN = "nothing is listening there now"
_LARGEST_BODY = 2**31
_HEARTBEAT_SECONDS = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0
# Seconds without a byte, after which a link counts as cut.
_TIMEOUT, _HEARTBEAT_TIMEOUT = httpx.Timeout(60, connect=10), httpx.Timeout(5)

T = TypeVar("T")


class _Interrupted(Exception):
    """The server cannot be reached for now, or has restarted."""


class Link:
    """Reaches the server through `HTTPS_PROXY`, if set; TLS still ends at the server."""

    def __init__(self, federation: Federation, key: ec.EllipticCurvePrivateKey) -> None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.minimum_version = ssl.TLSVersion.TLSv1_3
        tls.load_verify_locations(cadata=federation.authority)
        self._address = federation.address
        self._client = httpx.Client(
            base_url=self._address, verify=tls, headers={"accept-encoding": "identity"}
        )
        self._stopped = threading.Event()
        self._connected = False
        self.fleet = Fleet(key, self._post)

    def serve(self, answer: Callable[[Message], bytes]) -> None:
        """Answers instructions until `stop`, or until either side turns the other away."""
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        pause, told = _FIRST_PAUSE, ""
        try:
            while not self._stopped.is_set():
                try:
                    _readable(self.fleet.activate)
                    log.info("Connected to %s.", self._address)
                    self._connected, told = True, ""
                    while not self._stopped.is_set():
                        if (instruction := _readable(self.fleet.pull)) is not None:
                            _readable(self.fleet.push, instruction, answer(instruction))
                        pause = _FIRST_PAUSE
                except _Interrupted as cause:
                    self._connected = False
                    if told != (told := printable(str(cause))):
                        log.info("Waiting for a run at %s (%s).", self._address, told)
                    self._stopped.wait(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
        finally:
            self.stop()
            self._client.close()

    def stop(self) -> None:
        self._stopped.set()

    def _beat(self) -> None:
        while not self._stopped.wait(_HEARTBEAT_SECONDS):
            if self._connected:
                with suppress(Exception):  # the main loop meets the same fault, and acts on it
                    self.fleet.heartbeat()

    def _post(self, path: str, headers: dict[str, str], body: bytes) -> bytes:
        timeout = _HEARTBEAT_TIMEOUT if path == HEARTBEAT else _TIMEOUT
        try:
            with self._client.stream(
                "POST", path, headers=headers, content=body, timeout=timeout
            ) as response:
                content = _body(response)
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise FedprivError(
                    f"The certificate at {self._address} is not one that this site trusts "
                    f"({error}). Nothing was sent. If the coordinator has changed its address or "
                    "authority, join again with its new federation file."
                ) from None
            closed = "Connection refused" in str(error)
            raise _Interrupted(_NO_RUN if closed else str(error) or type(error).__name__) from None
        status = response.status_code
        if status == 403:
            raise FedprivError(
                f"{self._address} does not know this site's key: the site was removed, or never "
                "admitted. The coordinator admits it with `fedpriv server admit`."
            )
        if status == 401 and path == ACTIVATE:
            raise FedprivError(
                f"{self._address} did not accept this site's signature. Check both machines' "
                "clocks: they may differ by two minutes at most."
            )
        if path == PUSH and status in (409, 413):
            log.warning("The server did not take a reply (HTTP %d).", status)
        elif status != 200:
            raise _Interrupted(_NO_RUN if status == 503 else f"HTTP {status}")
        return content


def _body(response: httpx.Response) -> bytes:
    """Never decompressed, and never longer than a message can be."""
    body = io.BytesIO()
    for piece in response.iter_raw():
        body.write(piece)
        if body.tell() > _LARGEST_BODY:
            raise _Interrupted("its message is over 2 GB")
    return body.getvalue()


def _readable(call: Callable[..., T], *arguments: object) -> T:
    """Whatever a server sends, the site outlives it."""
    try:
        return call(*arguments)
    except (_Interrupted, FedprivError):
        raise
    except Exception as error:
        raise _Interrupted(f"its message cannot be read: {error}") from None
