"""A federation of real processes on loopback, each site in its own folder."""

import csv
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from fedpriv.deployment.coordinator import Coordinator
from fedpriv.deployment.running import run_across_sites
from fedpriv.deployment.site import Site
from fedpriv.experiment.files import experiment_from
from fedpriv.runs.progress import Progress
from tests.deployment.loopback import free_port

NAMES = ("a", "b", "c")
LABELS = ["cold", "warm"]

# Each command gets a process of its own, forked from one that has imported torch already.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "fedpriv.deployment.guard",
        "fedpriv.flower.server",
        "fedpriv.training.head",
        "transformers.models.bert.modeling_bert",
    ]
)


def _command(arguments, output, environment):
    import torch

    from fedpriv.cli.main import main

    torch.set_num_threads(1)
    for name in ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY", "all_proxy", "ALL_PROXY"):
        os.environ.pop(name, None)
    os.environ.update(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = ["fedpriv", *arguments]
    main()


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label", "person")[: len(rows[0])], *rows])


def made_up_rows(count, salt=""):
    words = {"cold": "iiii ice", "warm": "ssss sun"}
    return [(f"{words[LABELS[n % 2]]} {salt}{n}", LABELS[n % 2]) for n in range(count)]


def make_site(folder, file, model, labels=LABELS, **policy):
    person = "person" if policy.get("unit") == "person" else None
    values = {
        "name": folder.name,
        "data": {"source": str(file), "labels": labels, "person": person},
        "policy": {"models": [str(model)], **policy},
        "ledger": {"name": folder.name},
    }
    return Site.create(folder, values)


class Deployment:
    def __init__(self, folder, model, rows, labels=LABELS, **policy):
        """`rows` maps each site's name to its rows."""
        self.folder, self.model, self.labels = folder, str(model), labels
        self.files, self.processes, self.sites = folder / "files", {}, {}
        self.files.mkdir(parents=True)
        self.coordinator = Coordinator.create(
            folder / "server", "127.0.0.1", free_port(), "127.0.0.1"
        )
        for name, own in rows.items():
            file = self.files / f"{name}.csv"
            write_rows(file, own)
            self.sites[name] = make_site(folder / name, file, model, labels, **policy)
        self.coordinator.admit([site.application() for site in self.sites.values()])
        federation = self.coordinator.federation()
        for site in self.sites.values():
            site.join(federation, federation.fingerprint)
        self.threads = ThreadPoolExecutor(4)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)
        self.threads.shutdown(wait=False)

    def launch(self, name, *arguments, **environment):
        output = self.folder / f"{name}.out"
        arguments = [str(argument) for argument in arguments]
        process = _CONTEXT.Process(target=_command, args=(arguments, output, environment))
        process.daemon = True
        process.start()
        self.processes[name] = process
        return process

    def start(self, *names, **environment):
        for name in names or self.sites:
            self.launch(name, "site", "run", self.folder / name, **environment)
        return self

    def freeze(self, name):
        os.kill(self.processes[name].pid, signal.SIGSTOP)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.join()

    def output(self, name):
        return (self.folder / f"{name}.out").read_text()

    def experiment(self, **changes):
        """Keys are dotted, with `__` for the dot."""
        settings = {
            "data.source": str(self.files),
            "data.labels": self.labels,
            "data.max_length": 32,
            "model.name": self.model,
            "federation.rounds": 8,
        }
        return experiment_from(settings | {k.replace("__", "."): v for k, v in changes.items()})

    def run(self, experiment, out="run", after_round=lambda number: None, **options):
        class Watched(Progress):
            def round(self, entry, rounds):
                after_round(entry["round"])

        options = {"wait": 120} | options
        return run_across_sites(
            self.coordinator, experiment, self.folder / out, Watched(quiet=True), **options
        )
