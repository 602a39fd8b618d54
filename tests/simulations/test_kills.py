import random
import resource
import time

import numpy as np
import pytest

import fedpriv
from fedpriv.errors import FedprivError
from fedpriv.runs.checkpoint import has_checkpoint, load_checkpoint
from tests.processes import FEDPRIV, Family, as_options, wait_for


def test_a_study_killed_at_random_moments_ends_as_an_unbroken_one(small, tmp_path):
    overrides = small | {
        "federation.strategy": "fedavgm",
        "federation.rounds": 150,
        "federation.clients": 12,
        "federation.clients_per_round": 6,
        "privacy.unit": "client",
        "privacy.trust": "central",
        "privacy.clipping": "adaptive",
    }
    whole = fedpriv.run("demo", overrides, out=tmp_path / "whole", quiet=True)
    folder, luck, reached = tmp_path / "killed", random.Random(0), [0]
    command = [*FEDPRIV, "run", "demo", *as_options(overrides), "--out", folder]
    with Family() as family:
        for _ in range(3):
            process = family.start(command)
            wait_for(lambda: has_checkpoint(folder) and load_checkpoint(folder).round > reached[-1])
            time.sleep(luck.uniform(0, 0.05))
            process.kill()
            process.communicate()
            reached.append(load_checkpoint(folder).round)
            command = [*FEDPRIV, "resume", folder]
    assert reached[-1] < 150
    resumed = fedpriv.resume(folder, quiet=True)
    for entry, unbroken in zip(resumed.history, whole.history, strict=True):
        assert entry == pytest.approx(unbroken, rel=1e-4)
    np.testing.assert_allclose(
        *(load_checkpoint(r.folder).arrays["weight"] for r in (resumed, whole)), atol=1e-4
    )
    assert not list(folder.glob(".partial*"))


def test_a_full_disk_leaves_the_last_checkpoint_whole(small, tmp_path):
    folder = fedpriv.run("demo", small, out=tmp_path, quiet=True).folder
    checkpoint, limits = load_checkpoint(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    checkpoint.round += 1
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(FedprivError, match="Cannot write"):
            checkpoint.save(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_checkpoint(folder).round == checkpoint.round - 1
    assert not list(folder.glob(".partial*"))
