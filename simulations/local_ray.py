"""Start or join Ray so that it calls nobody, admits only this run, and leaves nothing."""

import contextlib
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from fedpriv.errors import FedprivError
from fedpriv.simulations import janitor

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
    folder = tempfile.mkdtemp(prefix="fedpriv-", dir="/tmp" if os.name == "posix" else None)
    command = [sys.executable, "-P", janitor.__file__, folder]
    pipes: dict[str, Any] = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    watcher = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **pipes)
    stack.enter_context(_token())
    stack.callback(_stop, folder, watcher)
    # Without cluster support Ray binds to loopback. Its own processes read the variable.
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # The API server asks cloud metadata addresses who hosts it, and no option turns that off.
    unwanted = ["start_api_server", "start_monitor"]
    unwanted += [] if options["log_to_driver"] else ["start_log_monitor"]
    with mock.patch.multiple(node.Node, **dict.fromkeys(unwanted, mock.DEFAULT)):
        ray.init(
            "local",
            include_dashboard=False,
            _temp_dir=os.path.join(folder, janitor.INNER),
            **options,
        )


@contextlib.contextmanager
def _token() -> Iterator[None]:
    """Without one, any user of this machine could run code in the workers, beside the rows."""
    from ray._private.authentication_test_utils import reset_auth_token_state

    secret = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    try:
        with mock.patch.dict(os.environ, secret):
            reset_auth_token_state()  # Ray reads both once a process, unless told to forget.
            yield
    finally:
        reset_auth_token_state()


def _stop(folder: str, watcher: "subprocess.Popen[bytes]") -> None:
    """Ray's shutdown does not wait for workers, and misses a start that was interrupted."""
    import ray

    started = janitor.processes_in(folder)
    try:
        ray.shutdown()
    finally:
        janitor.clear(folder, started)
        watcher.kill()
        watcher.communicate()
