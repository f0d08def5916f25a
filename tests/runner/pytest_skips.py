"""A pytest plugin that fails the run for a skip, or an expected failure, that allowed-skips does not list."""

import subprocess
from pathlib import Path

import pytest

unlisted: list[str] = []


def is_allowed(test: str, message: str) -> bool:
    return subprocess.run([Path(__file__).with_name("allowed-skips"), test, message]).returncode == 0


def judge(report: pytest.CollectReport | pytest.TestReport) -> None:
    if report.skipped and not is_allowed(report.nodeid, str(report.longrepr)):
        unlisted.append(report.nodeid)


pytest_collectreport = pytest_runtest_logreport = judge


def pytest_sessionfinish(session: pytest.Session) -> None:
    if unlisted:
        print("\nFAILED: tests/runner/allowed-skips does not allow skipping", *unlisted)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
