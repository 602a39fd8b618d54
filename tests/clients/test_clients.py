import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.client import NumPyClient
from flwr.serverapp import strategy as stock
from safetensors.numpy import load_file
from transformers import AutoModelForSequenceClassification

import fedpriv
from fedpriv.clients import ClientPool, HuggingFaceClient
from fedpriv.data.federation import load_federation
from fedpriv.errors import FedprivError
from fedpriv.experiment.facts import Facts
from fedpriv.experiment.files import load_experiment
from fedpriv.flower.client import Responder
from fedpriv.flower.internals import act_as_server
from fedpriv.privacy.plan import plan_with_defaults
from fedpriv.runs.checkpoint import load_checkpoint
from fedpriv.strategies.dispatcher import Dispatcher
from fedpriv.strategies.layout import to_record
from fedpriv.strategies.protocol import Job, request_digest
from fedpriv.training.tasks import load_task
from tests.strategies.plain import PlainGrid, record, values
from tests.tiny_models import save_tiny


def pool_for(overrides, recipe="demo"):
    experiment = load_experiment(recipe, overrides)
    data = load_federation(experiment)
    plan = plan_with_defaults(experiment, Facts.of(data.train_units, data.test_units, data.labels))
    model = plan.experiment.model
    task = load_task(model, data.labels, seed=0, runtime=experiment.runtime)
    rows = data.tokenised(model.name, experiment.data.max_length)
    return ClientPool(task, rows, data.train, data.test), plan, rows, data


@pytest.mark.parametrize("tune", ["head", "lora", "full"])
@pytest.mark.parametrize("unit", ["record", "none"])
def test_a_client_is_a_numpy_client_that_sends_what_it_trains(small, tune, unit):
    pool, plan, *_ = pool_for(small | {"model.tune": tune, "privacy.unit": unit})
    (client,) = pool.clients(plan, [1])
    before = client.get_parameters({})
    after, rows, _ = client.fit(before, {"server-round": 1})
    assert isinstance(client, NumPyClient) and rows == 20
    assert [array.shape for array in after] == [array.shape for array in before]
    assert not np.array_equal(after[-1], before[-1])
    whole = sum(
        array.size for array in load_file(f"{small['model.name']}/model.safetensors").values()
    )
    assert (sum(array.size for array in after) > whole / 2) == (tune == "full")


def test_a_private_client_reports_nothing_exact_and_never_repeats_its_noise(small):
    pool, plan, *_ = pool_for(small | {"data.public": False})
    (client,) = pool.clients(plan, [0])
    start = client.get_parameters({})
    one, other = (client.fit(start, {"server-round": 1}) for _ in range(2))
    assert one[2] == {} and not np.array_equal(one[0][0], other[0][0])
    with pytest.raises(FedprivError, match="no exact score"):
        client.evaluate(start, {})
    with pytest.raises(FedprivError, match="as planned"):
        client.fit(start, {"server-round": plan.rounds + 1})


@pytest.mark.parametrize("trust", ["central", "distributed"])
def test_a_client_without_its_privacy_step_refuses_to_send(small, trust):
    pool, plan, *_ = pool_for(small | {"privacy.trust": trust})
    (client,) = pool.clients(plan, [0])
    with pytest.raises(FedprivError, match="only from within"):
        client.fit(client.get_parameters({}), {"server-round": 1})
    with pytest.raises(FedprivError, match="cannot follow a plan"):
        HuggingFaceClient(pool.task, plan, client.train, client.test)


def test_a_request_outside_the_plan_gets_no_answer(small):
    pool, plan, *_ = pool_for(small | {"data.public": False})
    job = Job(run="0" * 32, experiment=plan.experiment, facts=plan.facts)
    dispatcher, arrays = (
        Dispatcher(plan, [2, 3, 4], job),
        to_record(pool.task.initial_parameters()),
    )
    act_as_server()
    for stage, attempt in [("train", 4), ("scores", 1), ("statistics", 2), (None, 0)]:
        content = RecordDict({"arrays": arrays})
        if stage:
            content["fedpriv"] = dispatcher.record(stage, attempt)
        with pytest.raises(FedprivError, match=r"no attempt|not from a fedpriv run"):
            Responder(pool).reply(Message(content, 2, "train"))


def test_federated_scores_are_weighted_by_rows(small, tmp_path):
    overrides = small | {"privacy.unit": "none", "data.test_rows": 25}
    at_server, at_clients = (
        fedpriv.run("demo", overrides | {"evaluation.on": on}, out=tmp_path / on, quiet=True)
        for on in ("server", "clients")
    )
    assert at_clients.metrics == pytest.approx(at_server.metrics, abs=1e-5)


def test_the_albert_job_gives_the_weights_of_stock_flower_with_a_plain_client(tmp_path):
    folder = str(save_tiny(tmp_path / "albert", "albert"))
    overrides = {"data.source": "demo", "data.max_length": 24, "runtime.workers": 0}
    overrides |= {"model.name": folder, "model.dropout": False, "training.learning_rate": 1e-3}
    pool, _, rows, data = pool_for(overrides, "imdb-albert")
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=4).eval()

    def plain(client, arrays, config):
        model.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
        own = rows.take(data.train[client])
        texts = [torch.tensor(row).long() for row in np.split(own.tokens, own.offsets[1:-1])]
        tokens = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True)
        mask = torch.arange(tokens.shape[1]) < torch.tensor(own.lengths)[:, None]
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        optimizer.zero_grad()
        model(tokens, attention_mask=mask, labels=torch.tensor(own.labels)).loss.backward()
        optimizer.step()
        return {name: value.numpy() for name, value in model.state_dict().items()}, len(own)

    start = pool.task.initial_parameters()
    theirs = values(stock.FedAvg().start(PlainGrid(2, plain), record(**start), 3).arrays)
    ours = load_checkpoint(
        fedpriv.run("imdb-albert", overrides, out=tmp_path / "run").folder
    ).arrays
    # A key's bias has no gradient but rounding error, which Adam scales up.
    for name in (name for name in start if not name.endswith("key.bias")):
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-5, err_msg=name)
    assert max(np.abs(ours[name] - start[name]).max() for name in start) > 2e-3


@pytest.mark.parametrize("key", ["arrays", "another name"])
def test_masks_are_bound_to_the_model_under_any_name(key):
    request = ConfigRecord({"job": "{}", "request": "{}"})
    one, other = (RecordDict({key: record(w=[value]), "fedpriv": request}) for value in (0.0, 1.0))
    assert request_digest(one) != request_digest(other)


def test_a_protected_client_does_not_report_its_number_of_rows(small):
    whole = {"data.public": False, "privacy.unit": "client", "privacy.trust": "central"}
    pool, plan, *_ = pool_for(small | whole)
    (client,) = pool.clients(plan, [0])
    assert client.fit(client.get_parameters({}), {"server-round": 1})[1:] == (1, {})
