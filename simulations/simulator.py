"""Owns Ray and its workers, for one run or for many."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Self

from fedpriv.experiment.settings import Runtime
from fedpriv.simulations.local_ray import connected_ray
from fedpriv.simulations.ray_workers import RayWorkers, fit_workers
from fedpriv.simulations.workers import InProcess, Workers

BARE_WORKER_BYTES = 1.2e9  # Python with torch and transformers, and a microbatch's activations.


class Simulator:
    """Runs that are given one `Simulator` reuse its workers, and the features that they hold."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._workers: RayWorkers | None = None
        self._address: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def workers(
        self,
        runtime: Runtime,
        clients: int,
        *,
        model_bytes: float = 0.0,
        modules: Sequence[str] = (),
        show_output: bool = False,
    ) -> Workers:
        """Returns at once. The workers import `modules` while the caller gets ready."""
        if runtime.workers == 0:
            return InProcess()
        if self._workers is None or runtime.ray_address != self._address:
            self.close()
            self._stack.enter_context(connected_ray(runtime.ray_address, show_output=show_output))
            self._stack.callback(self._dismiss)
            self._address = runtime.ray_address
        fit = fit_workers(runtime, self._nodes(), clients, BARE_WORKER_BYTES + model_bytes)
        if self._workers is None or self._workers.fit != fit:
            self._dismiss()
            self._workers = RayWorkers(fit, modules)
        return self._workers

    def _dismiss(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.close()

    def _nodes(self) -> list[dict[str, float]]:
        import ray

        nodes = [dict(node["Resources"]) for node in ray.nodes() if node["Alive"]]
        if self._address is None and len(nodes) == 1 and hasattr(os, "sched_getaffinity"):
            # Ray counts the machine's cores, even those that this process may not use.
            nodes[0]["CPU"] = min(nodes[0].get("CPU", 0), len(os.sched_getaffinity(0)))
        return nodes
