"""Real Ray processes."""

import ipaddress
import os
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import psutil
import pytest

import fedpriv
from fedpriv.errors import FedprivError
from fedpriv.runs.checkpoint import load_checkpoint
from tests.processes import FEDPRIV, Family, as_options, wait_for
from tests.simulations.own import Halfway, expected


def descendants():
    return [p for p in psutil.Process().children(recursive=True) if p.status() != "zombie"]


def weights(result):
    return np.concatenate([a.ravel() for a in load_checkpoint(result.folder).arrays.values()])


def test_one_process_and_two_workers_give_the_same_study(small, tmp_path):
    lora = small | {"model.tune": "lora", "model.dropout": True, "federation.clients": 5}
    with fedpriv.Simulator() as simulator:
        for name, overrides in {"lora": lora, "head": small}.items():
            alone, shared = (
                fedpriv.run(
                    "demo",
                    overrides | {"runtime.workers": workers},
                    out=tmp_path / f"{name}{workers}",
                    simulator=simulator,
                    quiet=True,
                )
                for workers in (0, 2)
            )
            np.testing.assert_allclose(weights(shared), weights(alone), rtol=1e-3, atol=1e-4)
        sockets = [s for process in descendants() for s in process.net_connections()]
        listening = [ipaddress.ip_address(s.laddr.ip) for s in sockets if s.status == "LISTEN"]
        assert listening
        assert all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in listening)
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in descendants())
        assert reads_the_cluster(os.environ)
        assert not reads_the_cluster({k: v for k, v in os.environ.items() if "RAY_AUTH" not in k})
    assert "RAY_AUTH_TOKEN" not in os.environ


def reads_the_cluster(environment):
    """Whether another process gets an answer from the Ray that this test has started."""
    import ray

    address = ray.get_runtime_context().gcs_address
    code = (
        "import grpc, os; token = os.environ.get('RAY_AUTH_TOKEN');"
        f"channel = grpc.insecure_channel({address!r}, [('grpc.enable_http_proxy', 0)]);"
        "call = channel.unary_unary('/ray.rpc.NodeInfoGcsService/GetAllNodeInfo');"
        "call(b'', 20, token and [('authorization', 'Bearer ' + token)])"
    )
    asked = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert not asked.returncode or b"UNAUTHENTICATED" in asked.stderr, asked.stderr
    return not asked.returncode


def test_a_cell_run_three_times_leaves_no_process_even_when_interrupted_or_killed(tmp_path):
    before, token = set(descendants()), tmp_path / "token"
    common = {"clients": 4, "rounds": 3, "workers": 2, "quiet": True}

    def interrupt(*_):
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        fedpriv.simulate(Halfway, evaluate_fn=interrupt, **common)
    assert set(descendants()) <= before

    token.touch()
    result = fedpriv.simulate(
        Halfway, config={"die-once": str(token)}, out=tmp_path / "a", **common
    )
    assert not token.exists() and result.metrics["loss"] == pytest.approx(expected(4, 3))
    assert [entry["train_visits"] for entry in result.history] == [1, 2, 3]

    with pytest.raises(FedprivError, match="workers died on the same clients"):
        fedpriv.simulate(Halfway, config={"die": True}, **common | {"workers": 1})
    assert set(descendants()) <= before


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_stopped_command_leaves_no_process(small, tmp_path, how):
    options = as_options(small | {"runtime.workers": 1, "federation.rounds": 100_000})
    with Family() as family:
        run = family.start([*FEDPRIV, "run", "demo", *options, "--out", tmp_path])
        wait_for(lambda: any(tmp_path.glob("*.toml")) and load_checkpoint(tmp_path).round > 1)
        started = psutil.Process(run.pid).children(recursive=True)
        (os.killpg if how == signal.SIGINT else os.kill)(run.pid, how)
        output = run.communicate(timeout=60)[0]
        assert run.returncode and "Traceback" not in output and len(started) > 2
        wait_for(lambda: not any(map(is_running, started)), 60)


def is_running(process):
    try:
        return process.is_running() and process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False


def test_a_cluster_of_two_nodes_shares_the_work_and_survives_losing_one(
    small, tmp_path, monkeypatch
):
    from ray._private import node, ray_constants
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    monkeypatch.setattr(node.Node, "start_api_server", mock.Mock())
    cluster, signed = Cluster(), tmp_path / "nodes"
    signed.mkdir()
    try:
        cluster.add_node(num_cpus=1, include_dashboard=False)
        second = cluster.add_node(num_cpus=1)
        remote = {"runtime.workers": None, "runtime.ray_address": cluster.address}
        there = fedpriv.run("demo", small | remote, out=tmp_path / "there", quiet=True)
        here = fedpriv.run("demo", small, out=tmp_path / "here", quiet=True)
        np.testing.assert_allclose(weights(there), weights(here), rtol=1e-3, atol=1e-4)

        def lose_a_node(number, arrays):
            if number == 1:
                cluster.remove_node(second, allow_graceful=False)
            return {}

        result = fedpriv.simulate(
            Halfway,
            clients=4,
            rounds=3,
            config={"sign-in": str(signed)},
            evaluate_fn=lose_a_node,
            ray_address=cluster.address,
            out=tmp_path / "own",
        )
    finally:
        cluster.shutdown()
    assert len(list(signed.iterdir())) == 2
    assert result.metrics["loss"] == pytest.approx(expected(4, 3))
