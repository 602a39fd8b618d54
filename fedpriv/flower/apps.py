"""The ServerApp and the ClientApp behind `flwr run`, for the experiment in the run config."""

import re
from contextlib import chdir
from functools import cached_property, lru_cache
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedpriv.clients.pool import ClientPool
from fedpriv.data.federation import load_federation
from fedpriv.errors import FedprivError
from fedpriv.experiment.files import load_experiment, parse_overrides, run_name
from fedpriv.experiment.settings import Experiment, chosen
from fedpriv.experiment.starter import NODES_FLAG
from fedpriv.flower.client import Responder
from fedpriv.flower.failures import failure_text
from fedpriv.flower.roster import Roster, meet
from fedpriv.flower.server import serve, set_up
from fedpriv.privacy.plan import plan_with_defaults
from fedpriv.runs.folder import check_unused, create_folder
from fedpriv.runs.progress import Progress
from fedpriv.strategies.fedavg import connected_nodes
from fedpriv.strategies.protocol import Introduction, introduction_content, is_opening
from fedpriv.training.tasks import load_task

NODES_SECONDS = 10.0  # Flower's simulator registers all of its nodes within this time.

server_app = ServerApp()
client_app = ClientApp()


@server_app.main()
def _serve(grid: Grid, context: Context) -> None:
    name, assignments, folder, out = _configured(context)
    experiment = _experiment(name, assignments, folder)
    target = Path(folder, out) if out else None
    check_unused(target)
    data = load_federation(experiment)
    nodes = connected_nodes(grid, len(data.train), NODES_SECONDS)
    if len(nodes) != len(data.train):
        raise FedprivError(
            f"The experiment has {len(data.train)} clients, but Flower started {len(nodes)} nodes. "
            f"Add to `flwr run`: {NODES_FLAG.format(len(data.train))}"
        )
    with Progress() as progress:
        met = meet(grid, nodes, experiment.runtime.round_timeout or 3600.0)
        # These clients go by their numbers, as in any simulation, so `fedpriv resume` can go on.
        setup = set_up(experiment, Roster(met.nodes, met.facts), data)
        for note in data.notes:
            progress.note(note)
        with chdir(folder):
            target = create_folder(target, run_name(name))
        result = serve(setup, grid, target, progress)
    progress.conclude(result)


@client_app.query()
@client_app.train()
@client_app.evaluate()
def _answer(message: Message, context: Context) -> Message:
    holder = _holder(*_configured(context)[:3])
    client = int(context.node_config["partition-id"])
    if is_opening(message):
        return Message(introduction_content(holder.introduction(client)), reply_to=message)
    try:
        return holder.responder.reply(message, client)
    except Exception as error:
        return Message(Error(0, failure_text(error, holder.experiment)), reply_to=message)


class _Holder:
    """Each of Flower's workers reads the data and loads the model once, for all its clients."""

    def __init__(self, experiment: Experiment) -> None:
        self._data = load_federation(experiment)
        self.experiment = plan_with_defaults(experiment, self._data.facts).experiment

    def introduction(self, client: int) -> Introduction:
        data = self._data
        return Introduction(
            name=str(client),
            train_units=data.train_units[client],
            test_units=data.test_units[client],
            labels=list(data.labels),
        )

    @cached_property
    def responder(self) -> Responder:
        experiment, data = self.experiment, self._data
        model = experiment.model
        rows = data.tokenised(chosen(model.name), experiment.data.max_length)
        task = load_task(model, data.labels, seed=experiment.seed, runtime=experiment.runtime)
        return Responder(ClientPool(task, rows, data.train, data.test))


@lru_cache(maxsize=1)
def _holder(name: str, assignments: str, folder: str) -> _Holder:
    return _Holder(_experiment(name, assignments, folder))


def _configured(context: Context) -> tuple[str, str, str, str]:
    name, assignments, folder, out = (
        str(context.run_config.get(key, "")) for key in ("experiment", "set", "folder", "out")
    )
    return name, assignments, str(Path(folder).absolute()), out


def _experiment(name: str, assignments: str, folder: str) -> Experiment:
    """A run config holds scalars only, so `set` is one text: "a.b=1 c.d=2"."""
    overrides = parse_overrides(filter(None, re.split(r"[\s;,]+(?=[\w.]+=)", assignments.strip())))
    if not Path(folder).is_dir():
        raise FedprivError(f"The run config's folder, {folder}, does not exist.")
    with chdir(folder):
        return load_experiment(name, overrides)
