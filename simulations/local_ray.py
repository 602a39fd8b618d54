"""Start or join Ray so that it calls nobody, listens on loopback only, and leaves nothing."""

import contextlib
import logging
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import psutil

from fedpriv.errors import FedprivError

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_DEDUP_LOGS": "0",
}


@contextlib.contextmanager
def connected_ray(address: str | None, *, show_output: bool) -> Iterator[None]:
    """A Ray that the user has started in this process is used as it is, and left running."""
    import ray

    if ray.is_initialized():
        yield
        return
    options: dict[str, Any] = {"log_to_driver": show_output, "logging_level": logging.ERROR}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, QUIET))
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        if address is None:
            _start(stack, options)
        else:
            _join(stack, address, options)
        yield


def _join(stack: contextlib.ExitStack, address: str, options: dict[str, Any]) -> None:
    import socket

    import ray

    host, _, port = address.rpartition(":")
    stack.callback(ray.shutdown)
    try:
        if port.isdigit() and "://" not in host:
            # Left to itself, Ray tries a wrong address for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, **options)
    except (OSError, ValueError, OverflowError) as error:
        raise FedprivError(
            f"No Ray cluster at runtime.ray_address = {address!r}: {error}"
        ) from error


def _start(stack: contextlib.ExitStack, options: dict[str, Any]) -> None:
    import ray
    from ray._private import node, ray_constants

    # Ray's sockets need a short path. The folder is its owner's alone, and goes with the run.
    short = "/tmp" if os.name == "posix" else None
    folder = stack.enter_context(tempfile.TemporaryDirectory("", "fedpriv-", short, True))
    stack.callback(_stop, folder)
    # Without cluster support Ray binds to loopback. Its own processes read the variable.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # The API server asks cloud metadata addresses who hosts it, and no option turns that off.
    unwanted = ["start_api_server", "start_monitor"]
    unwanted += [] if options["log_to_driver"] else ["start_log_monitor"]
    with mock.patch.multiple(node.Node, **dict.fromkeys(unwanted, mock.DEFAULT)):
        ray.init("local", include_dashboard=False, _temp_dir=folder, **options)


def _stop(folder: str) -> None:
    """Ray's shutdown does not wait for workers, and misses a start that was interrupted."""
    import ray

    started = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if any(folder in word for word in child.cmdline()):
                started += [child, *child.children(recursive=True)]
    try:
        ray.shutdown()
    finally:
        for process in started:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs([p for p in started if _is_alive(p)], timeout=1)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False
