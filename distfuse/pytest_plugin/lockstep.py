"""Ranks take each stage of a test run together, and agree on its outcome.

They do so through the store: a collective might pair with one that a failed test left behind.
"""

from __future__ import annotations

import contextlib
import json
import math
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import pytest
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from distfuse.runtime.comm.bootstrap.job import timeout
from distfuse.runtime.comm.bootstrap.launcher_detection import end_job
from distfuse.runtime.comm.fingerprint import name_ranks
from distfuse.runtime.comm.process_communicator import ProcessCommunicator

# After a failure, for ranks that may be stuck where we cannot see: in MPI or torch.distributed.
_GRACE_SECONDS = 5.0


class Verdict(NamedTuple):
    """How a stage ended on one rank."""

    rank: int
    stage: str
    outcome: str
    detail: str
    counts: Mapping[str, int]  # of the calls and collectives that the rank has started

    def __str__(self) -> str:
        return f"{self.outcome.upper()} on rank {self.rank}: {self.stage}\n{self.detail}".strip()


class Lockstep:
    def __init__(self, communicator: ProcessCommunicator) -> None:
        job, watchdog = communicator._job, communicator._watchdog
        assert job.store is not None and watchdog is not None
        self._rank, self._size, self._ledger = job.rank, job.size, watchdog.ledger
        store: Any = job.store  # whose type stub lacks `clone` and `append`
        self._store: Any = c10d.PrefixStore("distfuse/pytest", store.clone())
        self._timeout = timeout().total_seconds()
        self._stage = 0
        self._subtests: list[pytest.TestReport] | None = None  # a list while a test's body runs
        self._failed_subtests: list[pytest.TestReport] = []
        self._stopped = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        errors = [error.longreprtext for error in reporter.getreports("error")] if reporter else []
        outcome = "failed" if session.testsfailed else "passed"
        verdicts = self._agree("collection", outcome, "\n".join(errors))
        if len({verdict.outcome for verdict in verdicts}) > 1:
            self._end(verdicts, "the ranks have not collected the same tests.")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._subtests = subtests = list[pytest.TestReport]()
        try:
            yield
        finally:
            self._subtests = None
            self._failed_subtests = [report for report in subtests if report.failed]

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # so that expected failures are marked already
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._subtests is not None:  # no stage of its own, as ranks need not have as many
            self._subtests.append(report)
            return report
        worst = next((r for r in (report, *self._failed_subtests) if r.failed), report)
        self._failed_subtests = []
        verdicts = self._agree(f"{report.nodeid} ({report.when})", worst.outcome, _detail(worst))
        _adopt(report, verdicts)
        return report

    def pytest_unconfigure(self) -> None:
        self._stopped.set()
        self._watcher.join()
        self._agree("the end of the run", "passed", "")

    def _agree(self, stage: str, outcome: str, detail: str) -> list[Verdict]:
        """Every rank's verdict on this stage. It ends the job if they cannot go on together."""
        own = Verdict(self._rank, stage, outcome, detail, self._ledger.counts())
        start, first_failure = time.monotonic(), math.inf
        try:
            self._store.append(str(self._stage), json.dumps(own) + "\n")
            while len(verdicts := self._verdicts()) < self._size:
                now = time.monotonic()
                if any(verdict.outcome == "failed" for verdict in verdicts):
                    first_failure = min(first_failure, now)
                if now > min(start + self._timeout, first_failure + _GRACE_SECONDS):
                    absent = name_ranks(set(range(self._size)) - {v.rank for v in verdicts})
                    self._end(verdicts, f"waited {now - start:.0f} s for {absent} after {stage}.")
                time.sleep(min(0.0005 + (now - start) / 20, 0.1))
        except dist.DistError:
            self._end([own], f"rank 0 has gone, after {stage}.")
        if other := next((verdict for verdict in verdicts if verdict.stage != stage), None):
            self._end(
                verdicts,
                f"the ranks do not run the same tests: rank {self._rank} is at {stage}, but rank "
                f"{other.rank} at {other.stage}.",
            )
        self._check_partners(own.counts, verdicts)
        self._stage += 1
        return verdicts

    def _verdicts(self) -> list[Verdict]:
        key = str(self._stage)
        lines = self._store.get(key).splitlines() if self._store.check([key]) else []
        return sorted(Verdict(*json.loads(line)) for line in lines)

    def _watch(self) -> None:
        """Looks on while a test runs, since it may be waiting for a rank that has finished."""
        with contextlib.suppress(dist.DistError):
            while not self._stopped.wait(0.25):
                counts = self._ledger.counts()  # first, so that they are of no later stage
                self._check_partners(counts, self._verdicts())

    def _check_partners(self, counts: Mapping[str, int], verdicts: Sequence[Verdict]) -> None:
        for channel in self._ledger.channels():
            for verdict in verdicts:
                is_behind = verdict.counts.get(channel.name, 0) < counts.get(channel.name, 0)
                if is_behind and verdict.rank in channel.ranks:
                    self._end(
                        verdicts,
                        f"rank {self._rank} has started a call or collective that rank "
                        f"{verdict.rank} left {verdict.stage} without. No later test could run.",
                    )

    def _end(self, verdicts: Sequence[Verdict], problem: str) -> NoReturn:
        shown = {v.outcome: str(v) for v in reversed(verdicts) if v.outcome != "passed"}
        end_job("\n".join([*shown.values(), f"distfuse: {problem}"]))


def _detail(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):  # a skip's file, line and reason
        return report.longrepr[2].removeprefix("Skipped: ")
    if report.skipped:
        return f"expected failure {getattr(report, 'wasxfail', '')}".strip()
    parts = [report.longreprtext, report.capstdout, report.capstderr]
    return "\n".join(filter(None, parts)) if report.failed else ""


def _adopt(report: pytest.TestReport, verdicts: Sequence[Verdict]) -> None:
    """Give `report` the worst of the ranks' outcomes."""
    failed = [verdict for verdict in verdicts if verdict.outcome == "failed"]
    skipped = [verdict for verdict in verdicts if verdict.outcome == "skipped"]
    if failed:
        ranks = name_ranks([verdict.rank for verdict in failed])
        if report.failed:
            report.sections.append(("distfuse", f"Failed on {ranks}."))
            return
        report.outcome, report.longrepr = "failed", f"Failed on {ranks}:\n{failed[0].detail}"
    elif skipped and report.passed:
        path, line, _ = report.location
        reason = f"Skipped: on {name_ranks([v.rank for v in skipped])}: {skipped[0].detail}"
        report.outcome, report.longrepr = "skipped", (path, (line or 0) + 1, reason)
    else:
        return
    vars(report).pop("wasxfail", None)
