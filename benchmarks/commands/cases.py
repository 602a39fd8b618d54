"""The parts. Each yields a title, Python's arguments for fedpriv, and those of its baseline."""

import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

from benchmarks.commands.inputs import LABELS, texts, two_tables

TINY, DEFAULT = "google/bert_uncased_L-2_H-128_A-2", "intfloat/e5-small-v2"
TYPER = "-c", "import typer"
SETTINGS = "-c", "import typer, pydantic; pydantic.create_model('M', x=int)"
KEYS = "-c", f"{SETTINGS[1]}; import cryptography.x509"


def fedpriv(*words):
    return "-m", "fedpriv", *map(str, words)


def plain(*words):
    return "-m", "benchmarks.commands.plain", *map(str, words)


def python(code):
    return "-c", f"import fedpriv; {code}"


def prepare(arguments):
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


@contextmanager
def beside(*commands):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen([sys.executable, *words], **quiet) for words in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def experiment(source, model=TINY, *, by_owner=False, more=""):
    clients = '[federation]\npartition = "column"\ncolumn = "owner"\n' * by_owner
    path = source.with_suffix(".toml")
    data = f'[data]\nsource = "{source.name}"\nlabels = {LABELS}\n'
    path.write_text(f'{data}{clients}[model]\nname = "{model}"\n{more}')
    return path


def start(folder):
    yield "`--help`", fedpriv("--help"), TYPER
    yield "`init`", fedpriv("init", "--out", folder), SETTINGS
    yield "`import fedpriv`", python("pass"), ("-c", "pass")
    small, large = texts(folder / "s.csv", 600), texts(folder / "l.csv", 1_000_000, 50_000)
    for number in range(2000):
        texts(folder / "files" / f"{number}.csv", 5 + number % 90)
    yield "`plan`, 600 rows", fedpriv("plan", experiment(small)), plain("plan", small)
    call = python(f"fedpriv.plan('{experiment(small)}')")
    yield "`fedpriv.plan`, 600 rows", call, plain("plan", small)
    command = fedpriv("plan", experiment(large, by_owner=True))
    yield "`plan`, a million rows of 48,000 clients", command, plain("plan", large)
    command = fedpriv("plan", experiment(folder / "files"))
    yield "`plan`, 2,000 files", command, plain("plan", folder / "files")


def run(folder):
    small, large = texts(folder / "s.csv", 600), texts(folder / "l.csv", 100_000, 2000)
    toml, out, baseline = experiment(small, DEFAULT), folder / "a", plain("train", DEFAULT, small)
    yield "`run`, 600 rows, e5-small", fedpriv("run", toml, "--out", out), baseline
    call = python(f"fedpriv.run('{toml}', out='{folder / 'b'}')")
    yield "`fedpriv.run`, the same", call, baseline
    (out / "result.json").unlink()
    yield "`resume` after the last round, the same", fedpriv("resume", out), plain("load", DEFAULT)
    command = fedpriv("run", experiment(large, by_owner=True), "--out", folder / "c")
    yield "`run`, 100,000 rows of 2,000 clients", command, plain("train", TINY, large)
    (folder / "c" / "result.json").unlink()
    yield "`resume`, the same", fedpriv("resume", folder / "c"), plain("load", TINY)


def compare(folder):
    small, large = texts(folder / "s.csv", 600), texts(folder / "l.csv", 20_000)
    for source, rows, budgets in ((small, "600", "1,3"), (large, "20,000", "1,2,3,4,5,6,7,8")):
        runs, count = source.with_suffix(""), budgets.count(",") + 1
        grid = "--vary", f"privacy.epsilon={budgets}", "--out", runs
        command, baseline = fedpriv("sweep", experiment(source), *grid), plain("load", TINY)
        yield f"`sweep`, {count} runs on {rows} rows", command, plain("train", TINY, source, count)
        yield f"`audit`, {rows} rows", fedpriv("audit", experiment(source)), baseline
    one = next(runs.glob("*/result.json"))
    yield "`report`, one run", fedpriv("report", one.parent), plain("chart")
    for number in range(1000):
        (copy := folder / "many" / str(number)).mkdir(parents=True)
        shutil.copy(one, copy)
    command = fedpriv("report", folder / "many", "--out", folder / "many.html")
    yield "`report`, 1,000 runs", command, plain("chart")


def predict(folder):
    small, large = texts(folder / "s.csv", 100), texts(folder / "l.csv", 50_000)
    for name, model, tune in (("e5", DEFAULT, "head"), ("tiny", TINY, "full")):
        toml = experiment(small, model, more=f'tune = "{tune}"\n[runtime]\nworkers = 0\n')
        prepare(fedpriv("run", toml, "--set", "federation.rounds=1", "--out", folder / name))
    head, full, middle = folder / "e5/model", folder / "tiny/model", texts(folder / "m.csv", 3000)
    baseline = plain("encode", head, small)
    yield "`predict`, 100 rows, e5-small", fedpriv("predict", head, small), baseline
    yield "`evaluate`, the same", fedpriv("evaluate", head, small), baseline
    call = python(f"fedpriv.TrainedModel('{head}').predict_file('{small}')")
    yield "`TrainedModel.predict_file`, the same", call, baseline
    command = fedpriv("predict", head, middle)
    yield "`predict`, 3,000 rows, e5-small", command, plain("encode", head, middle)
    baseline = plain("pipeline", full, large)
    yield "`predict`, 50,000 rows, fully tuned", fedpriv("predict", full, large), baseline
    yield "`evaluate`, the same", fedpriv("evaluate", full, large), baseline


def own_clients(folder):
    client = (
        "import flwr.client, numpy\n"
        "class C(flwr.client.NumPyClient):\n"
        "    def fit(self, arrays, config): return [arrays[0] + 1], 1, {}\n"
        "arrays = [numpy.zeros(1000)]\n"
    )
    for clients in (10, 10_000):
        call = f"lambda _: C(), clients={clients}, rounds=3, initial_parameters=arrays"
        ours = python(f"{client}fedpriv.simulate({call}, out='{folder / str(clients)}')")
        yield f"`fedpriv.simulate`, {clients:,} idle clients", ours, plain("ray")


def deployment(folder):
    server, sites = folder / "server", [folder / name for name in "abc"]
    files = [texts(folder / "rows" / f"{name}.csv", 200) for name in "abc"]
    address = "--host", "127.0.0.1", "--listen", "127.0.0.1", "--port", free_port()
    yield "`server init`", fedpriv("server", "init", server, *address), KEYS

    def site_init(site, data):
        policy = "--labels", ",".join(LABELS), "--model", TINY
        return fedpriv("site", "init", site, "--data", data, *policy)

    large = texts(folder / "l.csv", 1_000_000)
    yield "`site init`, 200 rows", site_init(sites[0], files[0]), plain("read", files[0])
    yield "`site init`, a million rows", site_init(folder / "d", large), plain("read", large)
    for site, data in zip(sites[1:], files[1:], strict=True):
        prepare(site_init(site, data))
    applications = [site / f"{site.name}.application.json" for site in sites]
    yield "`server admit`, 3 sites", fedpriv("server", "admit", server, *applications), KEYS
    joins = [fedpriv("site", "join", site, server / "federation.json") for site in sites]
    yield "`site join`", joins[0], plain("load", TINY)
    yield "`site check`", fedpriv("site", "check", sites[0]), plain("load", TINY)
    for join in joins[1:]:
        prepare(join)
    toml = experiment(folder / "rows")
    with beside(*(fedpriv("site", "run", site) for site in sites)):
        command = fedpriv("server", "run", server, toml, "--out", folder / "run")
        title = "`server run`, with 3 × `site run` starting"
        yield title, command, fedpriv("run", toml, "--out", folder / "simulated")
        command = fedpriv("server", "resume", server, folder / "run")
        yield "`server resume`, finished", command, plain("load", TINY)
    yield "`site record`", fedpriv("site", "record", sites[0]), KEYS
    for words in (("sites", server), ("renew", server), ("remove", server, "c")):
        yield f"`server {words[0]}`", fedpriv("server", *words), KEYS


def vertical(folder):
    yield "`vertical keys`", fedpriv("vertical", "keys", "a", "--out", folder), KEYS
    yield "`vertical fingerprint`", fedpriv("vertical", "fingerprint", folder / "a.pem"), KEYS
    prepare(fedpriv("vertical", "keys", "b", "--out", folder))
    parties = '[first]\nname = "a"\nid = "id"\n[second]\nname = "b"\nid = "id"\nlabel = "y"\n'
    (job := folder / "job.toml").write_text(f'address = "localhost:{free_port()}"\n{parties}')
    for rows in (500, 20_000):
        joined, first, second = two_tables(here := folder / str(rows), rows)
        baseline = plain("regression", joined)
        split = "--label", "y", "--first", ",".join(f"x{i}" for i in range(10))
        command = fedpriv("vertical", "simulate", joined, *split, "--out", here / "run")
        yield f"`vertical simulate`, {rows:,} rows", command, baseline
        scores = "--out", here / "scores.csv"
        for verb, option, more in (("train", "--out", ()), ("predict", "--run", scores)):
            other = fedpriv("vertical", verb, job, first, "--as", "a", option, here / "a")
            ours = fedpriv("vertical", verb, job, second, "--as", "b", option, here / "b", *more)
            with beside(other) as (process,):
                yield f"`vertical {verb}`, the same", ours, baseline
                process.wait(60)


PARTS = {
    part.__name__: part
    for part in (start, run, compare, predict, own_clients, deployment, vertical)
}
