"""The one port that a coordinator opens: TLS, in front of four calls of Flower's Fleet API.

The SuperLink also has Control and Runtime APIs, which take no credentials and can run code. It
runs here behind the gate with no port of its own, so not even this machine's users reach them.
"""

import asyncio
import logging
import socket
import ssl
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedpriv.deployment.grid import FleetGrid, Seat
from fedpriv.errors import FedprivError
from fedpriv.flower.internals import ACTIVATE, HEARTBEAT, PULL, PUSH, SuperLink

_SMALL_BODY = 4096
_HOLD_SECONDS = 10  # that an idle site's pull is kept open; proxies cut quiet links after longer


class _Gate:
    """Decides from the path and headers alone whether Flower sees a request."""

    def __init__(self, grid: FleetGrid) -> None:
        self._grid = grid

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = self._objection(scope)
        handler = _refusal(status) if status else self._grid.superlink.app
        await handler(scope, receive, send)

    def _objection(self, scope: Scope) -> int | None:
        if scope["method"] != "POST" or scope["path"] not in (ACTIVATE, HEARTBEAT, PULL, PUSH):
            return 404
        headers = Headers(scope=scope)
        site = self._grid.site_with(SuperLink.claimed_key(headers))
        if site is None:
            return 403
        if "content-length" not in headers or "transfer-encoding" in headers:
            return 411
        if (length := int(headers["content-length"])) > _SMALL_BODY:
            if scope["path"] != PUSH or not SuperLink.is_signed(headers, site.key):
                return 413
            if length > self._grid.reply_limit(site):
                self._grid.give_up(site, f"sent a reply of {length:,} bytes, which is too large")
                return 413
        scope["site"] = site
        return None


class _Desk:
    """Sits between Flower's authentication and its handlers, so it meets only admitted sites."""

    def __init__(self, app: ASGIApp, grid: FleetGrid) -> None:
        self._app, self._grid = app, grid
        self._bells: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        loop = asyncio.get_running_loop()

        def wake(node: int) -> None:
            loop.call_soon_threadsafe(lambda: self._bells[node].set())

        grid.wake = wake

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        site: Seat = scope["site"]
        self._grid.hear(site, anew=scope["path"] == ACTIVATE)
        if scope["path"] == PUSH:
            return await self._take_reply(site, scope, receive, send)
        if scope["path"] == PULL:
            await self._hold(site)
            if self._grid.closed:
                return await _refusal(503)(scope, receive, send)
            self._grid.offer(site)
        return await self._app(scope, receive, send)

    async def _hold(self, site: Seat) -> None:
        bell = self._bells[site.node]
        bell.clear()
        if not (site.asked or self._grid.closed):
            with suppress(TimeoutError):
                await asyncio.wait_for(bell.wait(), _HOLD_SECONDS)

    async def _take_reply(self, site: Seat, scope: Scope, receive: Receive, send: Send) -> None:
        answered = SuperLink.answered_id(scope, site.node)
        if answered is None or answered != self._grid.open_id(site):
            await _refusal(409)(scope, receive, send)
            return
        try:
            await self._app(scope, receive, send)
        finally:
            self._grid.settle(site, answered, "sent a reply that cannot be read")


def _refusal(status: int) -> Response:
    # Flower's middleware turns any error that is not JSON into a 500.
    return Response(b"{}", status, media_type="application/json")


@contextmanager
def listening(grid: FleetGrid, tls: ssl.SSLContext, host: str, port: int) -> Iterator[None]:
    """Serves the grid's sites from a thread. An empty `host` means every interface."""
    try:
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        raise FedprivError(
            f"Cannot listen on port {port}: {error.strerror}. Is another run going on?"
        ) from None
    grid.superlink.app.user_middleware.append(Middleware(_Desk, grid=grid))
    # Flower logs each call, and a traceback for each faulty one; the grid says what matters.
    for name in ("flwr", "uvicorn.error"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    config = uvicorn.Config(
        _Gate(grid),
        ssl_context_factory=lambda *_: tls,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=60,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="gate", daemon=True)
    thread.start()
    try:
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        if not server.started:
            raise FedprivError(f"The server on port {port} did not start.")
        yield
    finally:
        grid.close()
        server.should_exit = True
        thread.join(5)
        listener.close()
