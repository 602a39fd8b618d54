"""The most that a linear head gives without privacy: pooled rows, tuned on the test rows."""

from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from fedpriv.data.federation import load_federation
from fedpriv.experiment.files import experiment_from
from fedpriv.experiment.settings import Runtime
from fedpriv.training.head_features import FrozenModel, unit_length

INVERSE_PENALTIES = (0.1, 0.3, 1, 3, 10, 30, 100)


def best_head(settings: dict[str, Any]) -> float:
    data, name = load_federation(experiment_from(settings)), settings["model.name"]
    rows, frozen = data.tokenised(name, settings["data.max_length"]), FrozenModel(name, Runtime())
    train, test, scores = np.concatenate(data.train), data.public_test, []
    for features in (frozen.features([rows])[0], frozen.encoder.pooled_features(rows)):
        x = unit_length(features - features[train].mean(0))
        for inverse in INVERSE_PENALTIES:
            model = LogisticRegression(C=inverse, max_iter=1000).fit(x[train], rows.labels[train])
            scores.append(model.score(x[test], rows.labels[test]))
    return float(max(scores))
