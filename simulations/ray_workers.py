"""Long-lived Ray actors, fitted to the machines and replaced when they die."""

import gc
import importlib
import itertools
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Runtime
from fedpriv.simulations.workers import Call

MOST_TRIES = 3  # A batch that kills this many workers would kill them all.
STRAGGLER_SECONDS = 30.0  # How long a run waits for more workers, once the first is up.
START_SECONDS = 600.0


class Actor:
    def __init__(self, threads: int, modules: Sequence[str]) -> None:
        # Set before torch is imported. Ray's default is one thread, whatever the actor reserves.
        os.environ["OMP_NUM_THREADS"] = str(threads)
        for module in modules:
            importlib.import_module(module)
        # Or each full collection would walk through all that those modules made.
        gc.freeze()
        self._key: Any = None

    def ping(self) -> None:
        """Returns once the actor is up."""

    def call(self, host: list[Any], method: str, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
        import ray

        # The reference comes in a list, so that Ray does not fetch the host again for each call.
        if host[0] != self._key:
            self._host = None
            self._host, self._key = ray.get(host[0]), host[0]
        return getattr(self._host, method)(*arguments), arguments[1]


@dataclass(frozen=True)
class Fit:
    workers: int
    cpus: float
    gpus: float

    @property
    def threads(self) -> int:
        return max(int(self.cpus), 1)


def fit_workers(
    runtime: Runtime, nodes: Sequence[dict[str, float]], clients: int, worker_bytes: float
) -> Fit:
    """As many workers as cores, GPUs, memory and a round's clients allow. Spare cores: threads."""
    gpus = 0.0
    if runtime.device != "cpu" and any(node.get("GPU") for node in nodes):
        gpus, nodes = runtime.gpus_per_worker or 1.0, [node for node in nodes if node.get("GPU")]
    elif runtime.gpus_per_worker or runtime.device.startswith("cuda"):
        raise FedprivError("The runtime settings ask for a GPU, but Ray finds none.")
    nodes = [node for node in nodes if node.get("CPU")]
    if not nodes:
        raise FedprivError("The Ray cluster offers no CPU.")
    slots = [
        int(node["GPU"] * math.floor(1 / gpus + 1e-9) if gpus else node["CPU"]) for node in nodes
    ]
    if gpus and (runtime.workers or 0) > sum(slots):
        raise FedprivError(
            f"Only {sum(slots)} workers fit the GPUs. Lower runtime.gpus_per_worker."
        )
    roomy = [max(int(node.get("memory", math.inf) // worker_bytes), 1) for node in nodes]
    # The estimate errs on the large side. Far past it, the machine would freeze before any died.
    if (runtime.workers or 0) > 2 * sum(roomy):
        raise FedprivError(
            f"runtime.workers is {runtime.workers:,}, but the free memory has room for about "
            f"{sum(roomy):,}. Lower it, or leave it out: one worker trains many clients."
        )
    workers = runtime.workers or max(min(sum(map(min, slots, roomy)), clients), 1)
    cores = [node["CPU"] for node in nodes]
    if workers > sum(cores):
        return Fit(
            workers, math.floor(100 * min(cores) / math.ceil(workers / len(nodes))) / 100, gpus
        )
    # The most threads with which every worker still finds a node.
    fitting = (n for n in range(int(max(cores)), 0, -1) if sum(c // n for c in cores) >= workers)
    return Fit(workers, next(fitting, 1), gpus)


class RayWorkers:
    """A worker that dies is replaced, and its call goes to another. Nothing had left it."""

    def __init__(self, fit: Fit, modules: Sequence[str]) -> None:
        import ray

        self._ray, self.fit, self._modules = ray, fit, modules
        self._class = ray.remote(
            num_cpus=fit.cpus, num_gpus=fit.gpus, scheduling_strategy="SPREAD"
        )(Actor)
        self._numbers = itertools.count()
        self._live: dict[int, Any] = {}
        self._starting: dict[Any, Any] = {}
        self._running: dict[Any, tuple[int, Call]] = {}
        self._failed_starts = 0
        for _ in range(fit.workers):
            self._start()

    def open(self, host: Any) -> None:
        try:
            self._host = self._ray.put(host)
        except TypeError as error:
            raise FedprivError(
                f"The clients cannot be sent to Ray's workers: {str(error).splitlines()[0]}. Make "
                "such objects inside client_fn, or pass workers=0."
            ) from error
        self._running.clear()

    def ready(self) -> list[int]:
        if not self._live:
            deadline = time.monotonic() + START_SECONDS
            while not self._live and time.monotonic() < deadline:
                self._admit(1, deadline - time.monotonic())
            if not self._live:
                raise FedprivError("No Ray worker has started. Is the cluster full?")
            self._admit(len(self._starting), STRAGGLER_SECONDS)
        self._admit(len(self._starting), 0)
        return list(self._live)

    def submit(self, worker: int, call: Call) -> None:
        reference = self._live[worker].call.remote([self._host], call.method, call.arguments)
        self._running[reference] = worker, call

    def finished(self, timeout: float | None) -> list[tuple[Any, Any]]:
        ray, results = self._ray, []
        for reference in ray.wait(list(self._running), timeout=timeout)[0] if self._running else ():
            worker, call = self._running.pop(reference)
            try:
                results.append(ray.get(reference))
            except ray.exceptions.RayTaskError as error:
                raise FedprivError(f"A worker could not run the clients: {error.cause}") from error
            except ray.exceptions.RayError:
                self._run_again(worker, call)
        return results

    def close(self) -> None:
        for actor in (*self._live.values(), *self._starting.values()):
            self._ray.kill(actor)

    def _start(self) -> None:
        actor = self._class.remote(self.fit.threads, self._modules)
        self._starting[actor.ping.remote()] = actor

    def _admit(self, count: int, timeout: float) -> None:
        if not self._starting:
            return
        for reference in self._ray.wait(list(self._starting), num_returns=count, timeout=timeout)[
            0
        ]:
            actor = self._starting.pop(reference)
            try:
                self._ray.get(reference)
                self._live[next(self._numbers)], self._failed_starts = actor, 0
            except self._ray.exceptions.RayError as error:
                self._failed_starts += 1
                if self._failed_starts >= MOST_TRIES * self.fit.workers:
                    raise FedprivError(f"Ray's workers cannot start: {error}") from error
                self._start()

    def _run_again(self, worker: int, call: Call) -> None:
        if worker in self._live:
            self._ray.kill(self._live.pop(worker))
            self._start()
        call.tries += 1
        if call.tries >= max(MOST_TRIES, self.fit.workers + 1):
            raise FedprivError(
                f"{call.tries} workers died on the same clients, most likely out of memory. Lower "
                "runtime.workers or runtime.microbatch_size, and resume the run."
            )
        busy = [number for number, _ in self._running.values()]
        self.submit(min(self.ready(), key=busy.count), call)
