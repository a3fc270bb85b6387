"""The pytest plugin for a run on several ranks. In a job of one it only adds the fixtures.

`pytest_distfuse` loads it when a test uses one of the fixtures. It joins the job, installs
`lockstep`, and silences every rank's report but the first's.
"""

from __future__ import annotations

import functools
import io
import os

import pytest

from distfuse.pytest_plugin.lockstep import Lockstep
from distfuse.runtime.comm.bootstrap import exits, launcher_detection
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.process_transport import ProcessTransport

pytest_plugins = ["pytest_distfuse"]


@pytest.hookimpl(trylast=True)  # after pytest has made its reporter
def pytest_configure(config: pytest.Config) -> None:
    if not launcher_detection.started_by_launcher(os.environ):
        return
    if config.getoption("numprocesses", None):
        raise pytest.UsageError(
            "pytest-xdist's workers cannot be the ranks of a job. Drop -n, or the launcher."
        )
    _show_output_on_abort(config)
    communicator = Communicator.instance()  # all ranks must join, even if only some would ask
    assert isinstance(communicator.transport, ProcessTransport)
    if communicator.size() > 1:
        config.pluginmanager.register(Lockstep(communicator.transport), "distfuse-lockstep")
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is not None and communicator.rank() != 0:  # rank 0 reports for all
        reporter._tw._file = io.StringIO()


def stand_by(session: pytest.Session) -> None:
    """Guards a run that has imported distfuse, and may join a job, without using the plugin."""
    config = session.config
    if launcher_detection.started_by_launcher(os.environ) and not config.pluginmanager.hasplugin(
        __name__
    ):
        _show_output_on_abort(config)
        if session.testsfailed:  # the other ranks may have tests that wait for this one
            exits.report_failure("could not collect its tests.", pytest.ExitCode.INTERRUPTED)


def _show_output_on_abort(config: pytest.Config) -> None:
    """Prints what pytest has captured if the job aborts, since that never returns to pytest."""
    capture = config.pluginmanager.get_plugin("capturemanager")

    def uncapture(message: str) -> None:
        if capture is not None:
            capture.suspend(in_=True)
            os.write(2, "\n".join(["", *filter(None, capture.read_global_capture())]).encode())
        if test := os.environ.get("PYTEST_CURRENT_TEST"):
            os.write(2, f"distfuse: the run ends in {test}\n".encode())

    launcher_detection.abort_listeners.append(uncapture)
    config.add_cleanup(functools.partial(launcher_detection.abort_listeners.remove, uncapture))
