"""Slow, plain implementations that the engine is held against."""

import numpy as np
import torch
from torch.nn import functional

from fedpriv.experiment.settings import Model, Runtime
from fedpriv.privacy.dpsgd import DPSGD
from fedpriv.privacy.mechanism import Mechanism
from fedpriv.privacy.randomness import Randomness
from fedpriv.training.loop import Member
from fedpriv.training.tasks import load_task
from tests.tiny_models import tiny_model, tiny_tokenizer

LABELS = ("no", "yes")


def tiny_task(folder, architecture, task="classification", tune="lora", *, double=True, **settings):
    """A task with dropout off, whose trainable parameters are all away from zero."""
    overrides = settings.pop("config", {})
    runtime = Runtime(device="cpu", **settings.pop("runtime", {}))
    tiny_model(architecture, task if task == "causal-lm" else None, **overrides).save_pretrained(
        folder
    )
    tiny_tokenizer(architecture).save_pretrained(folder)
    model = Model(name=str(folder), task=task, tune=tune, **{"dropout": False, **settings})
    loaded = load_task(model, LABELS, seed=0, runtime=runtime)
    if double:
        loaded.module.double()
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in loaded.engine.parameters.values():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    return loaded


def row_loss(model, rows, index):
    """The stock model's mean loss on one row, with no padding and no packing."""
    ids = torch.from_numpy(rows.tokens[rows.offsets[index] : rows.offsets[index + 1]]).long()
    logits = model(input_ids=ids[None]).logits[0]
    if logits.ndim == 1:
        return functional.cross_entropy(logits, torch.tensor(rows.labels[index]))
    return functional.cross_entropy(logits[:-1], ids[1:])


def flat_gradient(loss, model):
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    parts = torch.autograd.grad(loss, trainable, materialize_grads=True)
    return torch.cat([part.detach().flatten() for part in parts])


def unit_gradients(model, rows):
    model.eval()
    by_row = torch.stack([flat_gradient(row_loss(model, rows, i), model) for i in range(len(rows))])
    return torch.stack([by_row[rows.units == unit].mean(0) for unit in range(rows.unit_count)])


def clip_and_add(gradients, clip_norm):
    return sum(g * min(1.0, clip_norm / max(float(g.norm()), 1e-300)) for g in gradients)


def private_member(task, rows, clip_norm, *, rate=1.0, noise=1.0, steps=1, seed=0, **adaptive):
    """With the default rate, every unit is in every draw."""
    count = {"count_multiplier": 5.0} if adaptive else {}
    mechanism = Mechanism(units=rows.unit_count, sample_rate=rate, noise_multiplier=noise, **count)
    dpsgd = DPSGD(mechanism, clip_norm, steps, **adaptive)
    return Member(task.prepare(rows), Randomness.seeded(seed), dpsgd)


def assert_close(actual, expected, tolerance=1e-9):
    """The distance between the two, as a share of the expected one's length."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    assert np.linalg.norm(expected) > 0
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)
