"""The command line under torchrun, on the CPU solvers, with a cache for each rank as on separate machines."""

import json
import os
import signal
import sys
from pathlib import Path

from lt_tuner.commands import main
from lt_tuner.tuning import supervisor
from lt_tuner.tuning.supervisor import Supervisor
from tests.unit.conftest import LocalWorker


def run_and_log(self, job, watch, run=Supervisor.run):
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if attempt == 0 and job.problem.m == int(os.environ.get("DIES_AT_M", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    with (Path(os.environ["LT_TUNER_CACHE"]).parent / "searches").open("a") as log:
        print(json.dumps([attempt, int(os.environ["RANK"]), job.problem.m]), file=log)
    return run(self, job, watch)


if __name__ == "__main__":
    os.environ["LT_TUNER_CACHE"] += f"-{os.environ['RANK']}"
    sys.argv[1:] = [each.replace("RANK", os.environ["RANK"]) for each in sys.argv[1:]]
    supervisor.Worker = LocalWorker
    Supervisor.run = run_and_log
    main()
