"""Runs `fedpriv.run` on secret rows, and records every noise step and all that is sent.

A run on a neighbouring data set gets the same randomness and *replays* the first run's noised
values. Both then go through the same models, so any other difference between them is a leak.
"""

import itertools
import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fedpriv
from fedpriv.data.federation import FederatedData, load_federation
from fedpriv.data.rows import NO_LABEL
from fedpriv.experiment.files import experiment_from
from fedpriv.flower import server
from fedpriv.privacy import aggregation, noise
from fedpriv.privacy.masking import Ring
from fedpriv.privacy.plan import Plan
from fedpriv.privacy.randomness import Randomness
from fedpriv.runs import report
from fedpriv.simulations import experiments
from fedpriv.simulations.experiment_host import ExperimentHost
from fedpriv.simulations.grid import SimulatedGrid
from fedpriv.simulations.hosts import FIRST_NODE, Host
from fedpriv.strategies.dispatcher import Dispatcher
from fedpriv.training.task import Task

VICTIM = 1  # The client that holds the unit in which neighbours differ.
WORDS = ["rain", "goal", "tax", "sun", "cup", "bank", "wind", "team", "loan", "snow"]
LABELS = ["weather", "sport", "money"]


@dataclass
class NoiseStep:
    stage: str
    bound: float
    """The clip norm by which the step scales its noise."""
    values: np.ndarray
    noised: np.ndarray
    output: object
    rows: list
    """Those that were trained on since the step before."""


@dataclass
class Recording:
    plan: Plan = None
    steps: list = field(default_factory=list)
    sent: list = field(default_factory=list)
    """The server's messages: for each delivery, the clients and the contents."""
    replies: list = field(default_factory=list)
    files: dict = field(default_factory=dict)

    def mechanism(self, stage):
        if stage == "train":
            return next(iter(self.plan.training.values())).mechanism
        return getattr(self.plan, stage)


def write_rows(path, count=90, rows_a_person=3):
    generator = np.random.default_rng(0)
    lines = ["text,label,user"]
    for row in range(count):
        text = " ".join(generator.choice(WORDS, generator.integers(1, 5)))
        lines.append(f"{text},{LABELS[row // rows_a_person % 3]},u{row // rows_a_person}")
    path.write_text("\n".join(lines))
    return path


def without_a_unit(data: FederatedData, unit: str, held_out: bool) -> FederatedData:
    """The neighbour: one unit of the victim is a blank. A blank client also has fewer rows."""
    train, test = list(data.train), list(data.test)
    rows = test[VICTIM] if held_out else train[VICTIM]
    if unit == "client":
        rows = np.concatenate([train[VICTIM], test[VICTIM]])
        train[VICTIM] = train[VICTIM][:2]
    else:
        rows = rows[data.row_units[rows] == data.row_units[rows[0]]]
    blank = np.isin(np.arange(len(data.texts)), rows)
    return replace(
        data,
        train=train,
        train_units=[len(np.unique(data.row_units[indices])) for indices in train],
        texts=["" if gone else text for text, gone in zip(data.texts, blank, strict=True)],
        row_labels=np.where(blank, NO_LABEL, data.row_labels),
    )


def record(settings, scratch, *, replay=None, held_out=False, each_reply=True):
    """With `replay`, the run is on the neighbouring data set.

    Without `each_reply`, clients are trained side by side and summed, as in a simulation's workers.
    """
    recording, stage, bound, rows = Recording(), [None], [None], []
    experiment = experiment_from(settings | {"runtime.workers": 0})
    data = load_federation(experiment)
    if replay is not None:
        data = without_a_unit(data, experiment.privacy.unit, held_out)

    def noise_step(values, noised, output):
        if stage[0] is None:  # The rehearsal, on public rows.
            return output
        position = len(recording.steps)
        recording.steps.append(NoiseStep(stage[0], bound[0], values, noised, output, rows[:]))
        rows.clear()
        output = output if replay is None else replay.steps[position].output
        return output.clone() if torch.is_tensor(output) else output.copy()

    def with_count(real, clipped, mechanism):
        bound[0] = clipped.clip_norm
        return real(clipped, mechanism)

    def perturbed(real, values, std, randomness):
        noised = real(values, std, randomness)
        return noise_step(values.double().numpy().copy(), noised.double().numpy(), noised)

    def encode(real, ring, values, normals=None):
        encoded = real(ring, values, normals)
        return noise_step(np.array(values, float), ring.decode(encoded), encoded)

    def request(real, dispatcher, name, *arguments):
        recording.plan, stage[0] = dispatcher.plan, name
        return real(dispatcher, name, *arguments)

    def send(real, grid, method, messages, *arguments):
        clients = [message.metadata.dst_node_id - FIRST_NODE for message in messages]
        recording.sent.append((stage[0], clients, [plain(m.content) for m in messages]))
        return real(grid, method, messages, *arguments)

    def answer(real, host, message, states):
        reply = real(host, message, states)
        recording.replies.append((message.metadata.dst_node_id - FIRST_NODE, plain(reply.content)))
        return reply

    def run_rows(real, task, prepared, chosen, *arguments):
        if stage[0] == "train" and torch.is_grad_enabled():
            rows.extend(chosen.tolist())
        return real(task, prepared, chosen, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        keys = itertools.count()
        patch.setattr(Randomness, "secret", lambda: Randomness.seeded(next(keys)))
        patch.setattr(server, "secrets", SimpleNamespace(token_hex=lambda size: "0" * 2 * size))
        # Flower's strategies order the clients at random, and the simulator by their tokens.
        random.seed(0)
        patch.setattr(experiments, "_costs", lambda data, _: [1.0] * len(data.train))
        patch.setattr(experiments, "load_federation", lambda _: data)
        # The page is drawn from result.json, which is compared, and takes a second.
        patch.setattr(report, "write_report", lambda result: None)
        if each_reply:
            patch.setattr(ExperimentHost, "fold", Host.fold)
        wrap(patch, noise, "with_count", with_count)
        wrap(patch, aggregation, "with_count", with_count)
        wrap(patch, noise, "_perturbed", perturbed)
        wrap(patch, Ring, "encode", encode)
        wrap(patch, Dispatcher, "record", request)
        wrap(patch, SimulatedGrid, "_send", send)
        wrap(patch, ExperimentHost, "answer", answer)
        wrap(patch, Task, "run", run_rows)
        folder = Path(mkdtemp(dir=scratch)) / "run"
        fedpriv.run(experiment, out=folder, quiet=True)
    files = (path for path in folder.rglob("*") if path.is_file())
    recording.files = {str(path.relative_to(folder)): read(path) for path in files}
    return recording


def wrap(patch, owner, name, wrapper):
    """Has `wrapper(real, ...)` stand in for a function or a method."""
    real = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments, **named: wrapper(real, *arguments, **named))


def read(path):
    """The header of a safetensors file lists its metadata in no fixed order, so it is parsed."""
    content = path.read_bytes()
    if path.suffix != ".safetensors":
        return content
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def plain(content):
    return {
        (name, key): getattr(value, "data", value)
        for name, part in content.items()
        for key, value in part.items()
    }
