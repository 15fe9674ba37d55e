"""Runs jobs in worker processes until a deadline. A job that crashes or hangs costs only its own worker.

The pool and its workers talk through files, so that neither ever waits for the other. The worker that takes
job `n` makes `n.claim`, and `n.result` when it has ended.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_report.records import CRASHED, HUNG, NOT_REACHED, Job, Record

POLL_SECONDS = 0.05
# A worker ends itself when a job is overdue, with a traceback. It is killed if it has not by this much later.
GRACE_SECONDS = 3
# The jobs are given up after this many workers in a row have ended before they took one.
MAX_FALSE_STARTS = 3


@dataclass(frozen=True)
class Pool:
    # Starts a Python.
    python: Sequence[str]
    workers: int
    job_seconds: float
    # By `time.monotonic`.
    deadline: float

    def run(self, jobs: Sequence[Job], notify: Callable[[Record], None]) -> None:
        """Jobs start in order, and each gets one record."""
        with tempfile.TemporaryDirectory(prefix="gpu-report-", ignore_cleanup_errors=True) as folder:
            running = _Run(self, jobs, Path(folder), notify)
            try:
                while time.monotonic() < self.deadline and running.advance():
                    time.sleep(POLL_SECONDS)
            finally:
                running.stop()


@dataclass(frozen=True)
class _Worker:
    process: subprocess.Popen[bytes]
    log: Path


class _Run:
    def __init__(
        self, pool: Pool, jobs: Sequence[Job], folder: Path, notify: Callable[[Record], None]
    ) -> None:
        self.pool, self.jobs, self.folder, self.notify = pool, jobs, folder, notify
        self.workers: list[_Worker] = []
        self.started = self.false_starts = self.claimed = 0
        # The claims of the jobs that have no record yet, and the log of each worker that has taken a job.
        self.claims: dict[int, dict[str, Any]] = {}
        self.claimants: set[str] = set()
        queue = {"jobs": list(map(dataclasses.asdict, jobs)), "job_seconds": pool.job_seconds}
        (folder / "jobs.json").write_text(json.dumps(queue))

    def advance(self) -> bool:
        """Whether there is more to wait for."""
        # Before the files are read, so that all that an ended worker wrote is seen.
        ended = [worker for worker in self.workers if worker.process.poll() is not None]
        self._collect()
        overdue = time.monotonic() - self.pool.job_seconds - GRACE_SECONDS
        stuck = {claim["log"] for claim in self.claims.values() if claim["started"] < overdue}
        for worker in [worker for worker in self.workers if worker in ended or str(worker.log) in stuck]:
            self._retire(worker)
        waiting = len(self.jobs) - self.claimed if self.false_starts < MAX_FALSE_STARTS else 0
        while waiting and len(self.workers) < min(self.pool.workers, len(self.claims) + waiting):
            self._start()
        return bool(waiting or self.claims)

    def stop(self) -> None:
        for worker in self.workers:
            _kill(worker)
        self._collect()
        for number in list(self.claims):
            self._record(number, {"status": NOT_REACHED, "detail": "It was running when the time ended."})
        for job in self.jobs[self.claimed :]:
            self.notify(Record(job.name, NOT_REACHED))

    def _start(self) -> None:
        self.started += 1
        log = self.folder / f"worker{self.started}.log"
        with log.open("ab") as output:
            process = subprocess.Popen(
                [*self.pool.python, "-m", "gpu_report.worker", self.folder, log],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                process_group=0,
            )
        self.workers.append(_Worker(process, log))

    def _collect(self) -> None:
        while (path := self.folder / f"{self.claimed}.claim").exists():
            self.claims[self.claimed] = claim = json.loads(path.read_text())
            self.claimants.add(claim["log"])
            self.claimed += 1
            self.false_starts = 0
        for number in list(self.claims):
            if (path := self.folder / f"{number}.result").exists():
                self._record(number, json.loads(path.read_text()))

    def _retire(self, worker: _Worker) -> None:
        _kill(worker)
        self.workers.remove(worker)
        ending = f"The worker ended with status {worker.process.returncode}."
        for number, claim in list(self.claims.items()):
            if claim["log"] == str(worker.log):
                is_overdue = time.monotonic() - claim["started"] >= self.pool.job_seconds
                hung = {"status": HUNG, "detail": f"It did not end in {self.pool.job_seconds:g} s."}
                self._record(number, hung if is_overdue else {"status": CRASHED, "detail": ending})
        if str(worker.log) not in self.claimants and self.claimed < len(self.jobs):
            self.false_starts += 1
            if self.false_starts == MAX_FALSE_STARTS:
                self.notify(
                    Record("starting a worker", CRASHED, detail=ending, output=_text(worker.log, 0, None))
                )

    def _record(self, number: int, result: dict[str, Any]) -> None:
        claim = self.claims.pop(number)
        output = _text(Path(claim["log"]), claim["log_start"], result.pop("log_end", None))
        seconds = round(time.monotonic() - claim["started"], 2)
        self.notify(Record(self.jobs[number].name, **result, seconds=seconds, output=output))


def _kill(worker: _Worker) -> None:
    """With its compilers. A process that is stuck in the driver may outlast the signal, and is left."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker.process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        worker.process.wait(0.2)


def _text(log: Path, start: int, end: int | None) -> str:
    with log.open("rb") as file:
        file.seek(start)
        return file.read(-1 if end is None else end - start).decode(errors="replace")
