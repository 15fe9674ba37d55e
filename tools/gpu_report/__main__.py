"""The command: prepares the environment, and runs the stages one after another."""

from __future__ import annotations

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

from gpu_report import markdown
from gpu_report.pool import Pool
from gpu_report.records import (
    BAD,
    CRASHED,
    FAILED,
    PASSED,
    Job,
    Record,
    ReportError,
    StageReport,
    replace_text,
)
from gpu_report.stages import JOBS, STAGES, USUAL, Context

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PAGE = "gpu-report.md"
# With the time to stop its workers, a stage stays under nine minutes.
MAX_SECONDS = 520
SAVE_SECONDS = 2
# For the first import of PyTorch, from a disk that is cold.
FIRST_START_SECONDS = 180
# The executor is far slower than a card, and may have two cores.
REHEARSAL_SLOWDOWN = 5


def options_from(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python3 -m gpu_report", description="Tests and times Tilewright on a GPU."
    )
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; by default all but the last")
    parser.add_argument("--output", required=True, type=_path, help=f"the folder for STAGE.json and {PAGE}")
    parser.add_argument(
        "--wheels", type=_path, help="install these, and this checkout, into a temporary folder"
    )
    parser.add_argument("--peer", type=_path, action="append", default=[], help="as for `tilewright bench`")
    parser.add_argument(
        "--only", default="", help="run only the jobs whose names match this regular expression"
    )
    parser.add_argument("--seconds", type=float, help=f"the time for each stage, up to {MAX_SECONDS}")
    parser.add_argument(
        "--rehearse", type=int, choices=(80, 90, 100), help="on the executor, as this architecture"
    )
    options = parser.parse_args(words)
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(STAGES)}")
    if options.seconds is not None and not (
        options.seconds > 0 and (options.rehearse or options.seconds <= MAX_SECONDS)
    ):
        parser.error(f"--seconds must be above 0 and at most {MAX_SECONDS}")
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} has no wheels; run `make gpu-wheels` where there is a network")
    for path in options.peer:
        if not path.is_file():
            parser.error(f"there is no peer {path}")
    try:
        options.only = re.compile(options.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    options.stages = [name for name in STAGES if name in (options.stages or USUAL)]
    return options


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the name is empty")
    return Path(text).absolute()


class Folder:
    """The output: a JSON file for each stage, and one page of all the stages that are there."""

    def __init__(self, path: Path, stages: list[str]) -> None:
        self.path, self.saved = path, 0.0
        files = {name: path / f"{name}.json" for name in STAGES}
        # A visit to a card may not be repeatable. Proposals can always be made again.
        if taken := [str(files[name]) for name in stages if files[name].exists() and name != "defaults"]:
            raise ReportError(f"this would overwrite {', '.join(taken)}; name another folder")
        self.reports = {name: StageReport.read(file) for name, file in files.items() if file.exists()}
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._write_page()
        except OSError as error:
            raise ReportError(f"cannot write to {path}: {error.strerror}") from None

    def save(self, report: StageReport) -> None:
        self.reports[report.stage] = report
        report.save(self.path)
        self._write_page()
        self.saved = time.monotonic()

    def _write_page(self) -> None:
        replace_text(
            self.path / PAGE, markdown.page([self.reports[name] for name in STAGES if name in self.reports])
        )


def prepare(options: argparse.Namespace, scratch: Path) -> None:
    """The workers inherit all of this."""
    paths = [HERE.parent, ROOT / "tests"]
    if options.wheels:
        paths.insert(0, site := scratch / "site")
        offline = ["--no-index", "--find-links", options.wheels, "--no-deps", "--disable-pip-version-check"]
        command = [sys.executable, "-m", "pip", "install", "--quiet", *offline, "--target", site]
        if subprocess.run([*command, "--requirement", HERE / "wheels.txt", ROOT]).returncode:
            raise ReportError(f"pip cannot install from {options.wheels}; gather the wheels for this Python")
        os.environ["PATH"] = f"{site / 'bin'}{os.pathsep}{os.environ['PATH']}"
    paths += [Path(path).absolute() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    # Figures are those of the default schedules, whatever file lies about.
    os.environ.update(
        PYTHONPATH=os.pathsep.join(map(str, paths)), TILEWRIGHT_TUNING=str(scratch / "tuning.json")
    )
    (scratch / "tuning.json").write_text('{"version": 1, "kernels": {}}')
    os.chdir(ROOT)


def machine_facts(pool: Pool) -> dict[str, Any]:
    records: list[Record] = []
    pool.run([Job("looking for the GPU", f"{JOBS}.machine.facts")], records.append)
    if (record := records[0]).status != PASSED:
        raise ReportError(f"{record.name}: {record.status}\n{record.detail}\n{record.output}".strip())
    return dict(record.data)


def run_stage(report: StageReport, pool: Pool, folder: Folder, options: argparse.Namespace) -> None:
    def notify(record: Record) -> None:
        report.add(record)
        if record.status in BAD:
            print(f"  {record.status}: {record.name}", flush=True)
        # Few jobs are so quick, or so many, that each could not be saved at once.
        if record.seconds > SAVE_SECONDS or time.monotonic() > folder.saved + SAVE_SECONDS:
            save()

    def save() -> None:
        report.seconds = round(time.monotonic() - (pool.deadline - report.allowed_seconds), 1)
        folder.save(report)

    print(f"{report.stage}, for up to {report.allowed_seconds:.0f} s", flush=True)
    try:
        STAGES[report.stage].run(Context(report, folder.path, pool, notify, options.only, options.peer))
    except ReportError as error:
        notify(Record("the stage", FAILED, detail=str(error)))
    except Exception:
        notify(Record("the stage", CRASHED, detail=traceback.format_exc()))
    else:
        report.is_finished = True
    finally:
        save()


def run(options: argparse.Namespace, scratch: Path) -> list[StageReport]:
    """A stage also gets the time that the earlier ones have left. The first pays for the preparation."""
    folder, promised = Folder(options.output, options.stages), time.monotonic()
    python, slowdown, machine, reports = [sys.executable], 1, {}, []
    if options.rehearse:
        print(markdown.REHEARSAL, flush=True)
        python = ["env", f"PRETENDED_GPU={options.rehearse}", *python, "-m", "support.pretended_gpu"]
        slowdown = REHEARSAL_SLOWDOWN
    if options.stages != ["defaults"]:
        prepare(options, scratch)
    if not {"defaults", "cpu-tests"}.issuperset(options.stages):
        limit = FIRST_START_SECONDS * slowdown
        machine = machine_facts(Pool(python, 1, limit, time.monotonic() + limit))
    for name in options.stages:
        stage, now = STAGES[name], time.monotonic()
        promised += stage.seconds * slowdown
        seconds = options.seconds or min(max(promised - now, 0), MAX_SECONDS * slowdown)
        reports.append(StageReport(name, bool(options.rehearse), machine, round(seconds, 1)))
        run_stage(reports[-1], Pool(python, 1, stage.job_seconds * slowdown, now + seconds), folder, options)
    return reports


def main() -> None:
    options = options_from(sys.argv[1:])
    # So that the workers are stopped, and what has ended is saved.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-report-", ignore_cleanup_errors=True) as scratch:
            reports = run(options, Path(scratch))
    except ReportError as error:
        sys.exit(f"error: {error}")
    print(f"\n{markdown.overview(reports)}\n")
    for report in reports:
        print(*(f"{report.stage}: {line}\n" for line in markdown.left_out(report)), sep="", end="")
    if options.rehearse:
        print(markdown.REHEARSAL, markdown.NOT_REHEARSED, sep="\n")
    print(f"The report is {options.output / PAGE}")
    sys.exit(any(report.bad for report in reports))


if __name__ == "__main__":
    main()
