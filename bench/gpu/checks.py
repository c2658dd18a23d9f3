"""Running tests so that a skip cannot pass for a success."""

import re
from typing import Any

import pytest

_MISSING = re.compile(r"could not import '([\w.]+)'|only (the stand-in card) records")


class _Tally:
    def __init__(self) -> None:
        self.passed = 0
        self.failed: list[str] = []
        self.not_run: dict[str, str] = {}  # test -> what it lacks

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.skipped and (missing := _MISSING.search(str(report.longrepr))):
            self.not_run[report.nodeid] = missing[1] or missing[2]
        elif not report.passed:
            self.failed.append(report.nodeid)
        elif report.when == "call":
            self.passed += 1

    pytest_collectreport = pytest_runtest_logreport


def run_tests(arguments: list[str]) -> dict[str, Any]:
    """A skip for want of a package or the stand-in counts as not run, and any other as failed."""
    tally = _Tally()
    status = pytest.main(["-q", "--tb=short", *arguments], plugins=[tally])
    return vars(tally) | {"ok": status == 0 and tally.passed > 0 and not tally.failed}
