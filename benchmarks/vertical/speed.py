"""fedpriv's training against the `jax.grad` program of SecretFlow's tutorial, both on CHEETAH.

    python benchmarks/vertical/speed.py [tutorial] [20000] [200000] [--only fedpriv|baseline]

Each side runs in two fresh processes over the same TLS link, with the same batches and steps.
The clock covers compiling, key set-up, feeding the inputs, training and opening the weights.
"""

import argparse
import multiprocessing
import os
import tempfile
import time

import numpy as np

from fedpriv.vertical import link as links
from fedpriv.vertical.job import Training
from fedpriv.vertical.keys import make_keys
from fedpriv.vertical.schedule import Schedule


def workload(name):
    if name == "tutorial":
        from sklearn.datasets import load_breast_cancer
        from sklearn.model_selection import train_test_split

        x, y = load_breast_cancer(return_X_y=True)
        x = (x - x.min()) / (x.max() - x.min())
        x, _, y, _ = train_test_split(x, y, test_size=0.2, random_state=42)
        return x, y * 1.0, Training(optimizer="sgd", epochs=10, learning_rate=0.01, l2=0)
    random = np.random.default_rng(0)
    x = random.normal(size=(int(name), 100))
    y = x @ random.normal(size=100) / 5 + random.logistic(size=len(x)) > 0
    return x, y * 1.0, Training(optimizer="sgd", epochs=1, batch_size=1024, learning_rate=0.1, l2=0)


def plaintext(x, y, training):
    x = np.c_[x, np.ones(len(x))]
    schedule, weights = Schedule.of(training, len(x)), np.zeros(x.shape[1])
    for batch in schedule.batches * schedule.epochs:
        errors = 1 / (1 + np.exp(-x[batch] @ weights)) - y[batch]
        weights -= training.learning_rate * errors @ x[batch] / len(errors)
    return weights


def fedpriv(session, x, y, training):
    from fedpriv.vertical import regression
    from fedpriv.vertical.fixed_point import decode

    half = x.shape[1] // 2
    widths = [half, half + 1]
    own = (x[:, :half], None) if session.rank == 0 else (np.c_[x[:, half:], np.ones(len(x))], y)
    engine = regression.engine_for(session, widths, trained=len(x) * training.epochs)
    rows = regression.Columns(own[0], widths, own[1])
    weights = regression.fit(engine, rows, training, lambda *_: None)
    opened = engine.open(np.concatenate(weights), to=0)
    return None if opened is None else decode(opened)


def baseline(session, x, y, training):
    """The tutorial's method: inputs as shares, the exact sigmoid and log, SPU's defaults."""
    import jax
    import jax.numpy as jnp
    import spu
    from spu.utils import frontend

    jax.config.update("jax_enable_x64", False)
    rank, link, secret = session.rank, session.link, spu.Visibility.VIS_SECRET
    config = spu.RuntimeConfig(protocol=spu.ProtocolKind.CHEETAH, field=spu.FieldType.FM64)
    io, runtime = spu.Io(2, config), spu.Runtime(session.context, config)

    def send(share):
        link.send("share", share.meta)
        link.send("share", *share.share_chunks)

    def receive():
        share = spu.libspu.Share()
        share.meta, share.share_chunks = link.receive("share"), [link.receive("share")]
        return share

    def feed(name, values, owner):
        if rank == owner:
            shares = io.make_shares(values, secret)
            send(shares[1 - rank])
        runtime.set_var(name, shares[rank] if rank == owner else receive())

    def loss(weights, inputs, labels):
        p = 1 / (1 + jnp.exp(-(inputs @ weights[:-1] + weights[-1])))
        return -jnp.mean(jnp.log(p * labels + (1 - p) * (1 - labels)))

    def step(weights, left, right, labels):
        gradient = jax.grad(loss)(weights, jnp.concatenate([left, right], axis=1), labels)
        return weights - training.learning_rate * gradient

    x, y, half = x.astype(np.float32), y.astype(np.float32), x.shape[1] // 2
    schedule, start = Schedule.of(training, len(x)), np.zeros(x.shape[1] + 1, np.float32)
    names, programs, fed = ["weights", "left", "right", "labels"], {}, None
    feed("weights", start, 0)
    for batch in schedule.batches * schedule.epochs:
        parts = [x[batch, :half], x[batch, half:], y[batch]]
        if batch != fed:
            for name, part, owner in zip(names[1:], parts, (0, 1, 1), strict=True):
                feed(name, np.ascontiguousarray(part), owner)
            fed = batch
        if (size := len(y[batch])) not in programs:
            programs[size], _ = frontend.compile(
                frontend.Kind.JAX, step, [start, *parts], {}, names, [secret] * 4,
                lambda _: ["weights"],
            )  # fmt: skip
        runtime.run(programs[size])
    if rank == 1:
        return send(runtime.get_var("weights"))
    return io.reconstruct([runtime.get_var("weights"), receive()])


def party(rank, listener, folder, method, name, results):
    from fedpriv.vertical.engine import Session

    os.chdir(folder)
    x, y, training = workload(name)
    own, peer = ("a", "b") if rank == 0 else ("b", "a")
    keys = links.Credentials.of(f"{own}.pem", f"{own}.key", f"{peer}.pem", peer)
    if rank == 0:
        link = links.accept(listener, keys, 120, print)
    else:
        link = links.connect(listener.getsockname(), keys, 120)
    started, cpu = time.perf_counter(), time.process_time()
    weights = method(Session(link, rank, print), x, y, training)
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
    cpu += link.exchange("cpu", cpu)
    link.close()
    if rank == 0:
        error = np.abs(weights - plaintext(x, y, training)).max()
        results.put((seconds, cpu, link.traffic / 1e6, error))


def measure(method, name):
    spawn = multiprocessing.get_context("spawn")
    results = spawn.Queue()
    with tempfile.TemporaryDirectory() as folder, links.listen("127.0.0.1", 0) as listener:
        for party_name in "ab":
            make_keys(party_name, folder)
        shared = listener, folder, method, name, results
        parties = [spawn.Process(target=party, args=(rank, *shared)) for rank in (0, 1)]
        for process in parties:
            process.start()
        for process in parties:
            process.join()
    return results.get(timeout=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["tutorial", "20000", "200000"])
    parser.add_argument("--only", choices=["fedpriv", "baseline"])
    arguments = parser.parse_args()
    for name in arguments.workloads:
        figures = []
        for method in (baseline, fedpriv):
            if arguments.only in (None, method.__name__):
                figures.append(measure(method, name))
                print(
                    "{:>8} {:>8}: {:6.2f} s, {:6.1f} CPU s, {:7.1f} MB, error {:.1e}".format(
                        name, method.__name__, *figures[-1]
                    ),
                    flush=True,
                )
        if len(figures) == 2:
            speed, _, traffic, _ = np.divide(*figures)
            print(f"{name:>8}: {speed:.1f} times as fast, with 1/{traffic:.1f} of the traffic")


if __name__ == "__main__":
    main()
