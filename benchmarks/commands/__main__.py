"""Every command from start to first output and to the end: `python -m benchmarks.commands`."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.commands.cases import PARTS
from benchmarks.measure import measure

COLUMNS = ["", "First output", "Longest silence", "End", "Baseline", "Ratio"]


def baseline_seconds(arguments):
    figures = measure(arguments)
    if "error" in figures:
        raise SystemExit(f"The baseline {arguments} failed: {figures['error']}")
    return figures["process_seconds"]


def row(title, ours, baseline):
    if "error" in ours:
        return [title, f"failed ({ours['error']})"]
    seconds = ours["first_output_seconds"], ours["longest_silence"], ours["process_seconds"]
    times = [f"{value:.{2 if value < 1 else 1}f}" for value in (*seconds, baseline)]
    return [title, *times, f"{seconds[-1] / baseline:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS)
    baselines = {}
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    for name in parser.parse_args().part or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            for title, arguments, baseline in PARTS[name](Path(folder)):
                ours = measure(arguments, timeout=600)
                if baseline not in baselines:
                    baselines[baseline] = baseline_seconds(baseline)
                print(f"| {' | '.join(row(title, ours, baselines[baseline]))} |", flush=True)


main()
