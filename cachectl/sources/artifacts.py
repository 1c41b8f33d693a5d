"""What the CI services have in common: the request, and the account of what was passed over."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from cachectl.sources.http import NotFound


class Wanted(NamedTuple):
    name: str  # GitHub: the artifact's name. GitLab: the name of the job that made it
    branch: str | None = None
    run: int | None = None  # GitHub: the workflow run. GitLab: the pipeline
    sha256: str | None = None


def describe(repository: str, wanted: Wanted, run: str, commit: object, branch: object) -> str:
    return f"{wanted.name} of {repository}: {run}, commit {commit}, branch {branch}"


def none_usable(repository: str, wanted: Wanted, passed_over: Counter[str]) -> NotFound:
    where = f"run {wanted.run} of {repository}" if wanted.run else repository
    if wanted.branch:
        where += f", branch {wanted.branch}"
    reasons = ", ".join(f"{count} {reason}" for reason, count in passed_over.most_common())
    if reasons:
        return NotFound(
            f"no usable artifact {wanted.name!r} in {where} ({reasons}); run the job that uploads it"
        )
    return NotFound(f"no artifact {wanted.name!r} in {where}; check the name, or run the job that uploads it")
