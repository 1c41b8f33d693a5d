"""A pytest plugin that tells the warm-up whether any test has passed. Skipped tests do not count."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

VARIABLE = "CACHECTL_WARMUP_PASSED"  # names the file to create when a test passes


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" and report.passed and (path := os.environ.get(VARIABLE)):
        with suppress(OSError):  # a full disk must not fail the test
            Path(path).touch()
