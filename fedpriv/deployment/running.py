"""Runs an experiment across the admitted sites, with a simulation's progress and run folder."""

import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from flwr.app import Error, Message, RecordDict

from fedpriv.data.federation import load_public_test
from fedpriv.deployment import messages
from fedpriv.deployment.coordinator import Coordinator
from fedpriv.deployment.gate import listening
from fedpriv.deployment.grid import FleetGrid, Seat
from fedpriv.deployment.messages import LOST, REFUSED
from fedpriv.deployment.policy import RULES
from fedpriv.errors import FedprivError
from fedpriv.experiment.defaults import with_model
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import load_experiment, without_paths
from fedpriv.experiment.settings import Experiment, chosen
from fedpriv.flower.roster import Roster
from fedpriv.runs.checkpoint import Checkpoint, load_checkpoint
from fedpriv.runs.folder import RESULT_FILE, create_folder, resumable
from fedpriv.runs.progress import Progress
from fedpriv.runs.result import Result
from fedpriv.strategies.collecting import exchange
from fedpriv.strategies.layout import to_record
from fedpriv.strategies.protocol import Job, Statistics, read_introduction

# These shape simulated clients. Real ones hold what they hold.
_SIMULATION_ONLY = (
    "data.public data.train_rows federation.clients federation.partition federation.alpha "
    "federation.column federation.dropout"
)
_ANSWER_SECONDS = 3600  # for a site that is connected to load a model, or to save one


class RunGrid(FleetGrid):
    """Words the sites' errors itself, and leaves out of masked sums those that keep failing."""

    def __init__(
        self, admitted: Callable[[], Mapping[str, bytes]], patience: float, progress: Progress
    ) -> None:
        super().__init__(admitted, patience)
        self._progress = progress

    def get_node_ids(self) -> list[int]:
        return [site.node for site in self.sites() if self.is_online(site) and not site.benched]

    def worded(self, site: Seat, error: Error) -> Error:
        rule = error.reason if error.code == REFUSED else None
        # An attempt that was answered before a crash says nothing about the next one.
        site.benched = rule != "attempt"
        if rule in RULES:
            return Error(REFUSED, f"{site.name} refused: {RULES[rule]}.")
        return Error(messages.FAILED, f"{site.name} failed. The details are in its own log.")

    def wait_for(self, names: Sequence[str], seconds: float | None) -> list[str]:
        """Returns those that are still missing."""
        started, told = time.monotonic(), None
        while True:
            online = {site.name for site in self.sites() if self.is_online(site)}
            missing = [name for name in names if name not in online]
            if not missing or (seconds is not None and time.monotonic() - started >= seconds):
                return missing
            if told != (told := missing):
                self._progress.status(f"Waiting for {', '.join(missing)}")
            time.sleep(0.05)

    def nodes(self, names: Sequence[str]) -> list[int]:
        """A site that was removed keeps its place, under an id that leads nowhere."""
        known = {site.name: site.node for site in self.sites()}
        return [known.get(name, 2 + number) for number, name in enumerate(names)]

    def ask(self, names: Sequence[str], kind: str, content: RecordDict) -> dict[str, Message]:
        asked = [Message(content, node, kind) for node in self.nodes(names)]
        replies = {r.metadata.src_node_id: r for r in exchange(self, asked, _ANSWER_SECONDS)}
        return {
            name: replies.get(message.metadata.dst_node_id)
            or Message(Error(LOST, f"{name} did not answer in time."), reply_to=message)
            for name, message in zip(names, asked, strict=True)
        }


def run_across_sites(
    coordinator: Coordinator,
    experiment: Experiment | None,
    out: Path | None,
    progress: Progress,
    *,
    name: str = "experiment",
    sites: Sequence[str] = (),
    wait: float | None = None,
    patience: float = 120.0,
) -> Result:
    """With no `experiment`, goes on with the run in `out`, or hands its final model out again."""
    state = load_checkpoint(chosen(out)) if experiment is None else None
    if state is not None and not state.names:
        raise FedprivError(f"{out} holds a simulation. Use `fedpriv resume`.")
    experiment = state.experiment if state else _for_sites(chosen(experiment), progress)
    names = state.names if state else _chosen_sites(coordinator, sites)
    data = load_public_test(experiment)
    for note in data.notes:
        progress.note(note)
    settings, tls = coordinator.settings, coordinator.tls()
    grid = RunGrid(coordinator.node_keys, patience, progress)
    with listening(grid, tls, settings.listen, settings.port):
        progress.note(f"Listening at {coordinator.federation().address}")
        # Imported only now, while the sites connect.
        from fedpriv.deployment.models import weights_digest
        from fedpriv.flower.server import serve, set_up

        if state is None:
            if missing := grid.wait_for(names, wait):
                raise FedprivError(
                    f"{', '.join(missing)} did not connect within {wait:g} s. Each needs `fedpriv "
                    "site run` going; or choose the sites to run with by --site."
                )
            facts = _meet(grid, names, experiment, data.labels)
        else:
            admitted = [name for name in names if name in coordinator.sites()]
            grid.wait_for(admitted, patience if wait is None else wait)
            facts = state.facts
        if out is not None and (out / RESULT_FILE).exists():
            result = Result.load(out)
        else:
            progress.status("Loading the model")
            setup = set_up(experiment, Roster(grid.nodes(names), facts, names), data)
            run = state.run if state else secrets.token_hex(16)
            job = _job(run, setup.plan.experiment, setup.plan.facts, names)
            progress.status("The sites are checking the job")
            offer = messages.offer(job, weights_digest(chosen(experiment.model.name)))
            objections = _errors(grid.ask(names, messages.OFFER, offer).values())
            if objections and (state is None or len(objections) == len(names)):
                raise _not_begun(objections)
            for objection in objections:
                progress.note(objection)
            folder = chosen(out) if state else create_folder(out, name)
            progress.note(f"Run folder: {folder}")
            with resumable(folder, f"fedpriv server resume {coordinator.folder}", progress.note):
                result = serve(setup, grid, folder, progress)
        _hand_out(grid, load_checkpoint(result.folder), result, progress)
    return result


def _for_sites(experiment: Experiment, progress: Progress) -> Experiment:
    """The simulated experiment, as it runs on the sites' own files."""
    keys = _SIMULATION_ONLY.split() + ["data.test_rows"] * (experiment.data.public_test is None)
    # With no public source left it is no study, and settings that only a study has give way.
    overrides = {"data.source": "the sites' own files", **dict.fromkeys(keys)}
    if experiment.data.public_test is None:
        overrides["evaluation.on"] = "clients"
    deployed = load_experiment(experiment, overrides)
    if dropped := sorted(experiment.settings().keys() - deployed.settings().keys()):
        progress.note(f"Left out, since only a simulation uses them: {', '.join(dropped)}.")
    return with_model(deployed)


def _chosen_sites(coordinator: Coordinator, wanted: Sequence[str]) -> list[str]:
    admitted = coordinator.sites()
    if not admitted:
        raise FedprivError("No site is admitted. Run `fedpriv server admit` first.")
    if unknown := [name for name in wanted if name not in admitted]:
        raise FedprivError(f"No site is named {unknown[0]}. Admitted: {', '.join(admitted)}.")
    return sorted(set(wanted) or admitted)


def _meet(
    grid: RunGrid, names: Sequence[str], experiment: Experiment, labels: Sequence[str]
) -> Facts:
    replies = grid.ask(names, messages.OPEN, messages.opening(without_paths(experiment)))
    if objections := _errors(replies.values()):
        raise _not_begun(objections)
    met = []
    for name, reply in replies.items():
        try:
            met.append(read_introduction(reply.content))
        except FedprivError:
            raise _not_begun([f"{name} did not say how many units it holds."]) from None
    return Facts.of([site.train_units for site in met], [site.test_units for site in met], labels)


def _hand_out(grid: RunGrid, state: Checkpoint, result: Result, progress: Progress) -> None:
    progress.status("Sending the model to the sites")
    job = _job(state.run, state.experiment, state.facts, state.names)
    statistics = Statistics(**state.statistics) if state.statistics else None
    content = messages.final(job, to_record(state.arrays), statistics, result.metrics)
    for reply in grid.ask(state.names, messages.FINAL, content).values():
        if reply.has_error():
            later = " `fedpriv server resume` sends it again." * (reply.error.code == LOST)
            progress.note(f"A site did not get the final model: {reply.error.reason}{later}")


def _job(run: str, experiment: Experiment, facts: Facts, names: Sequence[str]) -> Job:
    return Job(run=run, experiment=without_paths(experiment), facts=facts, names=list(names))


def _errors(replies: Iterable[Message]) -> list[str]:
    return [str(reply.error.reason) for reply in replies if reply.has_error()]


def _not_begun(objections: Sequence[str]) -> FedprivError:
    return FedprivError(
        "\n  ".join(["The sites do not take this job. Asking cost them no budget.", *objections])
    )
