"""fedpriv as a user runs it: data, plan, checkpoints and report included."""

import sys
import time
from unittest import mock

import fedpriv
from benchmarks.simulation.workloads import report_rounds, settings
from fedpriv.experiment.files import experiment_from
from fedpriv.runs.progress import Progress

name, folder, mode = sys.argv[1:]
job, ends = settings(name, folder), []
if mode != "default":
    job["runtime.workers"] = int(mode)
with mock.patch.object(Progress, "round", lambda *_: ends.append(time.time())):
    fedpriv.run(experiment_from(job), out=f"{folder}/{mode}", quiet=True)
report_rounds(ends, job)
