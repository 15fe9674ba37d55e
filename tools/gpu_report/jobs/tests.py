"""Lists and runs tests. Each test is a pytest session of its own, in a process that keeps its imports."""

from __future__ import annotations

import contextlib
import io
from typing import Any

import pytest

from gpu_report.records import Failure, Skip

# The machine's own plugins are no part of the tests. The worker has a watchdog, which pytest's would cancel.
# What native code prints has to reach the log even if the process then dies.
OPTIONS = ["--disable-plugin-autoload", "-p", "no:faulthandler", "-p", "no:cacheprovider", "--capture=sys"]


class _Session:
    """A plugin that keeps what happened, and that runs only the test `wanted` if there is one."""

    def __init__(self, wanted: str | None = None) -> None:
        self.wanted = wanted
        self.tests: list[str] = []
        self.reports: list[Any] = []

    def run(self, arguments: list[str]) -> None:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = pytest.main([*OPTIONS, "--tb=short", *arguments], plugins=[self])
        if status in (pytest.ExitCode.INTERNAL_ERROR, pytest.ExitCode.USAGE_ERROR):
            raise Failure(f"pytest ended with {status!r}\n{printed.getvalue()}")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if self.wanted in (None, item.nodeid)]
        self.tests = [item.nodeid for item in items]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.reports.append(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)


def collect(*arguments: str) -> dict[str, Any]:
    """The tests, and the error of each file that cannot be imported."""
    (session := _Session()).run(["--collect-only", *arguments])
    return {
        "tests": session.tests,
        "errors": {report.nodeid: report.longreprtext for report in session.reports},
    }


def run(test: str) -> None:
    (session := _Session(test)).run([test.partition("[")[0]])
    if failed := [report for report in session.reports if report.failed]:
        printed = (f"{title}\n{text}" for title, text in failed[-1].sections)
        raise Failure("\n".join([*(report.longreprtext for report in failed), *printed]))
    if not session.tests:
        raise Failure("This process does not find the test.")
    for report in session.reports:
        if report.skipped:
            raise Skip(
                report.wasxfail
                if hasattr(report, "wasxfail")
                else report.longrepr[2].removeprefix("Skipped: ")
            )
