"""What the benchmarks share: a contender in a process of its own, and a table of ratios.

It needs only the standard library, so a contender in another environment can import it too.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
_MARK = "figures: "

Figures = dict[str, Any]


def report(**figures: Any) -> None:
    """Called by a contender, to hand its figures to `measure`."""
    print(f"\n{_MARK}{json.dumps(figures)}", flush=True)


def measure(
    arguments: Sequence[object],
    *,
    python: str = sys.executable,
    threads: int | None = None,
    environment: Mapping[str, str] | None = None,
    timeout: float = 3600,
) -> Figures:
    """Runs `python ARGUMENTS` from the repository's root.

    Gives what it reported, with `process_seconds`, `first_output_seconds`, `longest_silence` and
    `peak_gb`, the peak resident memory of its largest process.
    If it fails, `error` holds the last line that it printed.
    """
    variables = {**os.environ, "PYTHONPATH": str(ROOT), **(environment or {})}
    if threads is not None:
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        command = [python, *map(str, arguments)]
        child = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=log)
        written, moments = 0, [0.0]
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            time.sleep(0.005)
            if written != (written := os.fstat(log.fileno()).st_size):
                moments.append(time.perf_counter() - start)
            if time.perf_counter() - start > timeout:
                os.kill(child.pid, signal.SIGTERM)
                timeout += 60
        _, status, usage = ended
        moments.append(seconds := time.perf_counter() - start)
        child.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        lines = [line for line in log.read().splitlines() if line.strip()]
    if child.returncode:
        return {"error": f"exit status {child.returncode}: {''.join(lines[-1:])[:200]}"}
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    figures: Figures = {"process_seconds": seconds, "peak_gb": peak_bytes / 1e9}
    figures["first_output_seconds"] = moments[1]
    figures["longest_silence"] = max(later - earlier for earlier, later in pairwise(moments))
    for line in lines:
        if line.startswith(_MARK):
            figures |= json.loads(line.removeprefix(_MARK))
    return figures


def ratio_table(results: Mapping[str, Figures], key: str, heading: str, ours: str) -> str:
    """Markdown. `key` is a rate, or a time if its name ends in "seconds"."""
    rows = [["", heading, f"{ours} is faster by", "Peak memory, GB"], ["---"] * 4]
    for name, figures in results.items():
        if "error" in figures:
            rows.append([name, f"failed ({figures['error']})", "", ""])
            continue
        ratio = results.get(ours, {}).get(key, float("nan")) / figures[key]
        ratio = 1 / ratio if key.endswith("seconds") else ratio
        faster = "" if name == ours else f"{ratio:.2f}×"
        value = f"{figures[key]:.3g}" if figures[key] < 100 else f"{figures[key]:,.0f}"
        rows.append([name, value, faster, f"{figures['peak_gb']:.2f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
