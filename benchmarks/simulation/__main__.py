"""Clients a second, for fedpriv, Flower and pfl: `python -m benchmarks.simulation`."""

import argparse
import os
import sys
import tempfile
import time

from benchmarks.measure import measure, ratio_table
from benchmarks.simulation.workloads import WORKLOADS

CORES = len(os.sched_getaffinity(0))
TORCHRUN = ["-m", "torch.distributed.run", f"--nproc-per-node={CORES}", "--master-addr=127.0.0.1"]
CONTENDERS = {
    "fedpriv": ([], "ours", "default"),
    "fedpriv, a Ray worker a core": ([], "ours", str(CORES)),
    "Flower": ([], "stock_flower"),
    "pfl": ([], "apple_pfl"),
    "pfl, a process a core": (TORCHRUN, "apple_pfl"),
}


def entered(workload, contender, pfl_python):
    if "a round" in workload:
        return "Ray" in contender
    return "pfl" not in contender or (pfl_python and workload != "albert")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--contender", action="append", choices=CONTENDERS)
    parser.add_argument("--pfl-python", help="the Python of an environment that has pfl")
    options = parser.parse_args()
    for name in options.workload or WORKLOADS:
        results = {}
        with tempfile.TemporaryDirectory() as folder:
            if error := measure(["-m", "benchmarks.simulation.workloads", name, folder]).get(
                "error"
            ):
                sys.exit(f"Cannot prepare {name}: {error}")
            for contender in options.contender or CONTENDERS:
                if entered(name, contender, options.pfl_python):
                    launcher, module, *mode = CONTENDERS[contender]
                    results[contender] = measure(
                        [*launcher, "-m", f"benchmarks.simulation.{module}", name, folder, *mode],
                        python=options.pfl_python if "pfl" in contender else sys.executable,
                        environment={"LAUNCHED": str(time.time()), "GLOO_SOCKET_IFNAME": "lo"},
                    )
        columns = {
            "rate": "Clients a second",
            "first_round_seconds": "Seconds to the first round's end",
        }
        if name == "albert":
            columns = {"process_seconds": "Seconds for the whole process"}
        ours = next(iter(results))
        tables = [ratio_table(results, key, title, ours) for key, title in columns.items()]
        print(name, *tables, sep="\n\n", end="\n\n", flush=True)


main()
