"""A site's connection: outward only, to one server, and taken up again whenever it breaks."""

import logging
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from google.protobuf.message import DecodeError

from fedpriv.deployment.federation import Federation, printable
from fedpriv.errors import FedprivError
from fedpriv.flower.internals import ACTIVATE, PUSH, Fleet

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0
_TIMEOUT = httpx.Timeout(60, connect=10)


class _Interrupted(Exception):
    """The server cannot be reached for now, or has restarted."""


class Link:
    """Reaches the server through `HTTPS_PROXY`, if set; TLS still ends at the server."""

    def __init__(self, federation: Federation, key: ec.EllipticCurvePrivateKey) -> None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.minimum_version = ssl.TLSVersion.TLSv1_3
        tls.load_verify_locations(cadata=federation.authority)
        self._address = federation.address
        self._client = httpx.Client(base_url=self._address, verify=tls, timeout=_TIMEOUT)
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
                    self.fleet.activate()
                    log.info("Connected to %s.", self._address)
                    self._connected, told = True, ""
                    while not self._stopped.is_set():
                        if (instruction := self.fleet.pull()) is not None:
                            self.fleet.push(instruction, answer(instruction))
                        pause = _FIRST_PAUSE
                except (_Interrupted, DecodeError, TypeError, ValueError) as cause:
                    # The last three come of a response that is no message.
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
        try:
            response = self._client.post(path, headers=headers, content=body)
        except httpx.HTTPError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise FedprivError(
                    f"The certificate at {self._address} is not one that this site trusts "
                    f"({error}). Nothing was sent. If the coordinator has changed its address or "
                    "authority, join again with its new federation file."
                ) from None
            raise _Interrupted(str(error) or type(error).__name__) from None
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
            raise _Interrupted(f"HTTP {status}")
        return response.content
