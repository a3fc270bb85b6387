"""Makes the ranks run each phase of a test (setup, call, teardown) together, with one outcome.

After a phase, each rank posts its outcome to the job's store, and all adopt the worst. A collective
would not do, since it might pair with one that a failed test left behind.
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

from distfuse.runtime.comm.bootstrap.job import timeout
from distfuse.runtime.comm.bootstrap.launcher_detection import end_job
from distfuse.runtime.comm.fingerprint import name_ranks
from distfuse.runtime.comm.process_transport import ProcessTransport

# After a failure, for ranks that may be stuck where we cannot see: in MPI or torch.distributed.
_GRACE_SECONDS = 5.0


class RankOutcome(NamedTuple):
    """How a phase ended on one rank."""

    rank: int
    phase: str
    outcome: str
    detail: str
    counts: Mapping[str, int]  # of the calls and collectives that the rank has started

    def __str__(self) -> str:
        return f"{self.outcome.upper()} on rank {self.rank}: {self.phase}\n{self.detail}".strip()


class Lockstep:
    def __init__(self, transport: ProcessTransport) -> None:
        job, watchdog = transport.job, transport.watchdog
        assert job.store is not None and watchdog is not None
        self._rank, self._size, self._in_flight = job.rank, job.size, watchdog.in_flight
        store: Any = job.store  # whose type stub lacks `clone` and `append`
        self._store: Any = dist.PrefixStore("distfuse/pytest", store.clone())
        self._timeout = timeout().total_seconds()
        self._phase = 0
        self._subtests: list[pytest.TestReport] | None = None  # a list while a test's body runs
        self._failed_subtests: list[pytest.TestReport] = []
        self._stopped = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        reporter = session.config.pluginmanager.get_plugin("terminalreporter")
        errors = [error.longreprtext for error in reporter.getreports("error")] if reporter else []
        outcome = "failed" if session.testsfailed else "passed"
        results = self._agree("collection", outcome, "\n".join(errors))
        if len({result.outcome for result in results}) > 1:
            self._end(results, "the ranks have not collected the same tests.")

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
        if self._subtests is not None:  # no phase of its own, as ranks need not have as many
            self._subtests.append(report)
            return report
        worst = next((r for r in (report, *self._failed_subtests) if r.failed), report)
        self._failed_subtests = []
        results = self._agree(f"{report.nodeid} ({report.when})", worst.outcome, _detail(worst))
        _adopt(report, results)
        return report

    def pytest_unconfigure(self) -> None:
        self._stopped.set()
        self._watcher.join()
        self._agree("the end of the run", "passed", "")

    def _agree(self, phase: str, outcome: str, detail: str) -> list[RankOutcome]:
        """Every rank's outcome of this phase. It ends the job if they cannot go on together."""
        own = RankOutcome(self._rank, phase, outcome, detail, self._in_flight.counts())
        start, first_failure = time.monotonic(), math.inf
        try:
            self._store.append(str(self._phase), json.dumps(own) + "\n")
            while len(results := self._results()) < self._size:
                now = time.monotonic()
                if any(result.outcome == "failed" for result in results):
                    first_failure = min(first_failure, now)
                if now > min(start + self._timeout, first_failure + _GRACE_SECONDS):
                    absent = name_ranks(set(range(self._size)) - {v.rank for v in results})
                    self._end(results, f"waited {now - start:.0f} s for {absent} after {phase}.")
                time.sleep(min(0.0005 + (now - start) / 20, 0.1))
        except dist.DistError:
            self._end([own], f"rank 0 has gone, after {phase}.")
        if other := next((result for result in results if result.phase != phase), None):
            self._end(
                results,
                f"the ranks do not run the same tests: rank {self._rank} is at {phase}, but rank "
                f"{other.rank} at {other.phase}.",
            )
        self._check_partners(own.counts, results)
        self._phase += 1
        return results

    def _results(self) -> list[RankOutcome]:
        key = str(self._phase)
        lines = self._store.get(key).splitlines() if self._store.check([key]) else []
        return sorted(RankOutcome(*json.loads(line)) for line in lines)

    def _watch(self) -> None:
        """Checks in the background that a running test does not wait for a finished rank."""
        with contextlib.suppress(dist.DistError):
            while not self._stopped.wait(0.25):
                counts = self._in_flight.counts()  # first, so that they are of no later phase
                self._check_partners(counts, self._results())

    def _check_partners(self, counts: Mapping[str, int], results: Sequence[RankOutcome]) -> None:
        for counter in self._in_flight.counters():
            for result in results:
                is_behind = result.counts.get(counter.name, 0) < counts.get(counter.name, 0)
                if is_behind and result.rank in counter.ranks:
                    self._end(
                        results,
                        f"rank {self._rank} has started a call or collective that rank "
                        f"{result.rank} left {result.phase} without. No later test could run.",
                    )

    def _end(self, results: Sequence[RankOutcome], problem: str) -> NoReturn:
        shown = {v.outcome: str(v) for v in reversed(results) if v.outcome != "passed"}
        end_job("\n".join([*shown.values(), f"distfuse: {problem}"]))


def _detail(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):  # a skip's file, line and reason
        return report.longrepr[2].removeprefix("Skipped: ")
    if report.skipped:
        return f"expected failure {getattr(report, 'wasxfail', '')}".strip()
    parts = [report.longreprtext, report.capstdout, report.capstderr]
    return "\n".join(filter(None, parts)) if report.failed else ""


def _adopt(report: pytest.TestReport, results: Sequence[RankOutcome]) -> None:
    """Give `report` the worst of the ranks' outcomes."""
    failed = [result for result in results if result.outcome == "failed"]
    skipped = [result for result in results if result.outcome == "skipped"]
    if failed:
        ranks = name_ranks([result.rank for result in failed])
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
