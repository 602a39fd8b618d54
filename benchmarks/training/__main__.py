"""Examples a second and peak memory, for fedpriv and its peers: `python -m benchmarks.training`."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure, ratio_table
from benchmarks.training.workloads import WORKLOADS

CONTENDERS = {
    "fedpriv": ("ours", "private"),
    "fedpriv, dropout on": ("ours", "dropout"),
    "fedpriv, no oneDNN": ("ours", "no-onednn"),
    "fedpriv, no privacy": ("ours", "no-privacy"),
    "Opacus": ("peers", "opacus"),
    "Opacus, sorted": ("peers", "opacus", "sorted"),
    "Opacus ghost, sorted": ("peers", "opacus-ghost", "sorted"),
    "Opake": ("peers", "opake"),
    "Opake, sorted": ("peers", "opake", "sorted"),
    "transformers, no privacy": ("peers", "plain"),
    "transformers, no privacy, sorted": ("peers", "plain", "sorted"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--contender", action="append", choices=CONTENDERS)
    parser.add_argument("--opake-python", help="the Python of an environment that has Opake")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--steps", type=int, help="timed steps, in place of each workload's own")
    parser.add_argument(
        "--results", type=Path, help="a JSON file to keep figures in and go on from"
    )
    options = parser.parse_args()
    kept = options.results
    results = json.loads(kept.read_text()) if kept and kept.exists() else {}
    for name in options.workload or WORKLOADS:
        workload, figures = WORKLOADS[name], results.setdefault(name, {})
        with tempfile.TemporaryDirectory() as folder:
            rows = Path(folder, "rows.json")
            # A child's peak memory starts from its parent's, so this process must stay small.
            steps = options.steps or workload.steps
            written = measure(["-m", "benchmarks.training.workloads", name, steps, rows])
            if "error" in written:
                sys.exit(f"Cannot prepare {name}: {written['error']}")
            for contender in options.contender or CONTENDERS:
                module, *mode = CONTENDERS[contender]
                python = options.opake_python if "opake" in mode else sys.executable
                # Ghost clipping pays only for whole weight matrices, and refuses shared ones.
                unsuited = "opacus-ghost" in mode and name != "distilbert-full"
                if contender in figures or python is None or unsuited:
                    continue
                arguments = ["-m", f"benchmarks.training.{module}", name, rows, *mode]
                figures[contender] = measure(arguments, python=python, threads=options.threads)
                if kept:
                    kept.write_text(json.dumps(results))
        ordered = {
            contender: figures[contender] for contender in CONTENDERS if contender in figures
        }
        print(
            f"\n{name}\n\n{ratio_table(ordered, 'rate', 'Examples a second', 'fedpriv')}",
            flush=True,
        )


main()
