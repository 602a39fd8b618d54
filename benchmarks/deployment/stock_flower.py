"""Trivial rounds on stock Flower: a SuperLink and SuperNodes with TLS and node authentication."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from cryptography.hazmat.primitives import serialization

from fedpriv.deployment.certificates import issue, make_authority, new_key

PROJECT = """
[project]
name = "trivial"
version = "1.0.0"
[tool.flwr.app]
publisher = "benchmark"
[tool.flwr.app.components]
serverapp = "trivial:server"
clientapp = "trivial:client"
"""

APP = """
import json, time
import numpy as np
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

client = ClientApp()
server = ServerApp()

@client.train()
def train(message, context):
    return Message(message.content, reply_to=message)

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < {sites}:
        time.sleep(0.2)
    ends = [time.perf_counter()]
    for _ in range({rounds}):
        content = RecordDict({{"arrays": ArrayRecord([np.random.rand({size}).astype("f4")])}})
        replies = grid.send_and_receive([Message(content, node, "train") for node in nodes])
        assert sum(reply.has_content() for reply in replies) == {sites}
        ends.append(time.perf_counter())
    with open({out!r}, "w") as file:
        json.dump(np.diff(ends).tolist(), file)
"""


def round_seconds(folder: Path, ports: list[int], rounds: int, size: int) -> list[float]:
    """`ports` holds a free port for the SuperLink, then one for each SuperNode."""
    project, out, address = folder / "trivial", folder / "seconds.json", f"127.0.0.1:{ports[0]}"
    project.mkdir(parents=True)
    (project / "pyproject.toml").write_text(PROJECT)
    (project / "trivial.py").write_text(
        APP.format(sites=len(ports) - 1, rounds=rounds, size=size, out=str(out))
    )
    authority = make_authority("benchmark")
    authority.save(folder / "ca.pem", folder / "ca.key")
    issue(authority, ["127.0.0.1"]).save(folder / "server.pem", folder / "server.key")
    (folder / "config.toml").write_text(
        f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "{address}"\n'
        f'root-certificates = "{folder / "ca.pem"}"\n'
    )
    environment = os.environ | {
        "FLWR_HOME": str(folder),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))

        def start(command: str) -> subprocess.Popen:
            process = subprocess.Popen(
                command.split(), cwd=folder, env=environment, stdout=log, stderr=log
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        start(
            f"flower-superlink --host 127.0.0.1 --port {ports[0]} --enable-supernode-auth "
            "--ssl-ca-certfile ca.pem --ssl-certfile server.pem --ssl-keyfile server.key"
        )
        while "Uvicorn running" not in (folder / "log").read_text():
            time.sleep(0.2)
        for port in ports[1:]:
            _save_ssh_keys(folder / f"node{port}")
            start(f"flwr supernode register node{port}.pub").wait()
            start(
                f"flower-supernode --superlink {address} --root-certificates ca.pem "
                f"--auth-supernode-private-key node{port} --host 127.0.0.1 --port {port}"
            )
        start("flwr run trivial --stream").wait()
    if not out.exists():
        sys.exit((folder / "log").read_text())
    return json.loads(out.read_text())


def _save_ssh_keys(path: Path) -> None:
    key, forms = new_key(), serialization
    private = (forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption())
    path.write_bytes(key.private_bytes(*private))
    public = key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH)
    path.with_suffix(".pub").write_bytes(public)
