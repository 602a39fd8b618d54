"""Each command's nearest equivalent in the usual libraries, with no privacy and no checks."""

import sys
from pathlib import Path


def read(source):
    import pandas

    files = sorted(Path(source).glob("*.csv")) or [source]
    return pandas.concat(map(pandas.read_csv, files))


def plan(source):
    """Reads the rows, counts each owner's, and calibrates a single noise multiplier."""
    import dp_accounting as dp

    read(source).groupby("owner").size()
    dp.calibrate_dp_mechanism(
        dp.pld.PLDAccountant,
        lambda noise: dp.SelfComposedDpEvent(dp.GaussianDpEvent(noise), 30),
        3,
        1e-5,
        dp.ExplicitBracketInterval(2, 20),
        tol=0.01,
    )


def load(model):
    from transformers import AutoModel, AutoTokenizer

    AutoModel.from_pretrained(model), AutoTokenizer.from_pretrained(model)


def _encoded(model, table):
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(model)
    encoder.max_seq_length = 128
    return encoder.encode(table["text"].tolist())


def train(model, source, fits=1):
    from sklearn.linear_model import LogisticRegression

    features = _encoded(model, table := read(source))
    for strength in range(1, int(fits) + 1):
        LogisticRegression(C=strength).fit(features, table["label"])


def encode(model, source):
    table = read(source)
    table.assign(predicted=_encoded(model, table).argmax(1)).to_csv(sys.stdout)


def pipeline(model, source):
    import transformers

    table, classify = read(source), transformers.pipeline("text-classification", model)
    found = classify(table["text"].tolist(), batch_size=32, truncation=True, max_length=128)
    table.assign(predicted=[answer["label"] for answer in found]).to_csv(sys.stdout)


def ray():
    """Imports Flower, and has a Ray that calls nobody run one task."""
    import flwr.client  # noqa: F401
    import ray

    from fedpriv.simulations.local_ray import connected_ray

    with connected_ray(None, show_output=False):
        ray.get(ray.remote(lambda: None).remote())


def chart():
    from matplotlib.figure import Figure

    figure = Figure()
    figure.subplots().plot(range(30))
    figure.savefig(sys.stdout.buffer, format="svg")


def regression(source):
    from sklearn.linear_model import LogisticRegression

    table = read(source)
    LogisticRegression().fit(table.drop(columns=["id", "y"]), table["y"])


globals()[sys.argv[1]](*sys.argv[2:])
