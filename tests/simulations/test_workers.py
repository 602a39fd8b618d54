from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Message, RecordDict

import fedpriv
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Runtime
from fedpriv.simulations import experiments
from fedpriv.simulations.experiment_host import ExperimentHost
from fedpriv.simulations.grid import SimulatedGrid
from fedpriv.simulations.ray_workers import Fit, fit_workers
from fedpriv.simulations.workers import Call, InProcess, LateWorkers

GB = 1e9


@pytest.mark.parametrize(
    ("runtime", "nodes", "clients", "fit"),
    [
        ({}, [{"CPU": 8, "memory": 64 * GB}], 100, Fit(8, 1, 0)),
        ({}, [{"CPU": 8, "memory": 64 * GB}], 2, Fit(2, 4, 0)),
        ({}, [{"CPU": 8, "memory": 5 * GB}], 100, Fit(2, 4, 0)),
        ({}, [{"CPU": 3}, {"CPU": 3}], 3, Fit(3, 1, 0)),
        ({"workers": 4}, [{"CPU": 2}], 100, Fit(4, 0.5, 0)),
        ({}, [{"CPU": 16, "GPU": 2}, {"CPU": 64}], 100, Fit(2, 8, 1)),
        ({"gpus_per_worker": 0.3}, [{"CPU": 16, "GPU": 2}], 100, Fit(6, 2, 0.3)),
        ({"device": "cpu"}, [{"CPU": 4, "GPU": 2}], 100, Fit(4, 1, 0)),
    ],
)
def test_workers_fit_the_cores_memory_and_gpus(runtime, nodes, clients, fit):
    nodes = [{"memory": 999 * GB} | node for node in nodes]
    assert fit_workers(Runtime(**runtime), nodes, clients, 2 * GB) == fit


def test_asking_for_a_gpu_that_is_not_there_is_an_error():
    with pytest.raises(FedprivError, match="GPU"):
        fit_workers(Runtime(device="cuda"), [{"CPU": 2}], 10, GB)


def test_more_workers_than_the_memory_holds_are_refused_before_any_starts():
    with pytest.raises(FedprivError, match="room for about 8"):
        fit_workers(Runtime(workers=64), [{"CPU": 2, "memory": 16 * GB}], 100, 2 * GB)


class Three(InProcess):
    def ready(self):
        return [0, 1, 2]

    def submit(self, worker, call):
        self.given[worker] = [message.metadata.dst_node_id - 2 for message in call.arguments[0]]


def shares(grid, workers, clients):
    workers.given = {}
    grid.push_messages([Message(RecordDict(), client + 2, "train") for client in clients])
    return workers.given


def test_work_is_balanced_by_cost():
    costs, workers = np.random.default_rng(0).lognormal(3, 1.2, 200), Three()
    given = shares(SimulatedGrid(workers, None, costs), workers, range(200))
    assert [costs[share].sum() for share in given.values()] == pytest.approx(
        [costs.sum() / 3] * 3, rel=0.01
    )


def test_a_client_with_features_returns_to_its_worker():
    workers = Three()
    grid = SimulatedGrid(workers, None, [1.0] * 30, sticky=True)
    first, later = shares(grid, workers, range(30)), shares(grid, workers, range(29, 0, -4))
    assert all(set(later[worker]) <= set(first[worker]) for worker in later)


def test_a_worker_needs_no_model_folder_of_its_own(small, tmp_path, monkeypatch):
    def elsewhere(workers, host, *arguments, **options):
        gone = host.experiment.model.model_copy(update={"name": "/no/such/folder"})
        experiment = host.experiment.model_copy(update={"model": gone})
        files = experiments._files_of(Path(small["model.name"]))
        host = ExperimentHost(experiment, host.labels, host.rows, host.train, host.test, files)
        return SimulatedGrid(workers, host, *arguments, **options)

    here = fedpriv.run("demo", small, out=tmp_path / "here", quiet=True)
    monkeypatch.setattr("fedpriv.simulations.grid.SimulatedGrid", elsewhere)
    assert fedpriv.run("demo", small, out=tmp_path / "there", quiet=True).history == here.history


@pytest.mark.parametrize(("rounds", "moves"), [(3, False), (10**9, True)])
def test_a_light_job_turns_to_ray_only_if_much_of_it_is_left(rounds, moves):
    class Echo:
        def replies(self, messages, states):
            return messages

    later = InProcess()
    workers = LateWorkers(lambda: later, rounds)
    workers.open(Echo())
    for number in range(3):
        workers.submit(workers.ready()[0], Call("replies", (number, {})))
        assert workers.finished(0) == [(number, {})]
        assert hasattr(later, "_host") == (moves and number > 0)


@pytest.mark.parametrize(("rounds", "on_ray"), [(3, False), (20_000, True)])
def test_only_a_heavy_head_starts_ray(small, rounds, on_ray, tmp_path, monkeypatch):
    def start(*arguments, **options):
        raise LookupError("Ray")

    monkeypatch.setattr(fedpriv.Simulator, "workers", start)
    changes = small | {"runtime.workers": None, "federation.rounds": rounds}
    with pytest.raises(LookupError, match="Ray") if on_ray else nullcontext():
        result = fedpriv.run("demo", changes, out=tmp_path, quiet=True)
        assert len(result.history) == rounds
