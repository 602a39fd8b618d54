"""Run real commands, and find whatever they leave behind."""

import contextlib
import os
import subprocess
import sys
import time
import uuid

import psutil

from tests.deployment.loopback import free_port

FEDPRIV = [sys.executable, "-m", "fedpriv"]


def as_options(overrides):
    values = {key: str(v).lower() if isinstance(v, bool) else v for key, v in overrides.items()}
    return [
        word for key, v in values.items() for word in ("--set", f"{key}={'' if v is None else v}")
    ]


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def flower_settings(home):
    """For `flwr run`: a home folder and ports of its own, but the usual cache of models."""
    return {
        "HOME": str(home),
        "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),
        "FLWR_HOME": str(home / ".flwr"),
        "FLWR_LOCAL_CONTROL_API_PORT": str(free_port()),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
    }


class Family(contextlib.AbstractContextManager):
    """Commands, and all of their descendants, known by a mark in their environment."""

    def __init__(self, **environment):
        self._mark = uuid.uuid4().hex
        # Ray's workers overwrite the start of their environment with their title.
        self.environment = os.environ | environment | {"ZZ_FEDPRIV_TEST": self._mark}

    def start(self, command, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(
            command, env=self.environment, start_new_session=True, **pipes | options
        )

    def run(self, command, **options):
        """The exit status and the output."""
        process = self.start(command, **options)
        output = process.communicate(timeout=900)[0]
        return process.returncode, output

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("ZZ_FEDPRIV_TEST") == self._mark:
                    found.append(process)
        return found

    def __exit__(self, *exception):
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                process.kill()
