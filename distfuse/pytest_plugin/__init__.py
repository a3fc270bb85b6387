"""The pytest plugin for a run on several ranks. In a job of one it only adds the fixtures."""

from __future__ import annotations

import functools
import io
import os

import pytest

from distfuse.pytest_plugin.lockstep import Lockstep
from distfuse.runtime.comm.bootstrap import exits, launcher_detection
from distfuse.runtime.comm.communicator import Communicator
from distfuse.runtime.comm.process_communicator import ProcessCommunicator

pytest_plugins = ["pytest_distfuse"]


@pytest.hookimpl(trylast=True)  # after pytest has made its reporter
def pytest_configure(config: pytest.Config) -> None:
    if not launcher_detection.started_by_launcher(os.environ):
        return
    if config.getoption("numprocesses", None):
        raise pytest.UsageError(
            "pytest-xdist's workers cannot be the ranks of a job. Drop -n, or the launcher."
        )
    _show_last_words(config)
    communicator = Communicator.instance()  # all ranks must join, even if only some would ask
    assert isinstance(communicator, ProcessCommunicator)
    if communicator.size() > 1:
        config.pluginmanager.register(Lockstep(communicator), "distfuse-lockstep")
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is not None and communicator.rank() != 0:  # rank 0 reports for all
        reporter._tw._file = io.StringIO()


def stand_by(session: pytest.Session) -> None:
    """For a run that has imported distfuse without asking for the plugin, and may start a job."""
    config = session.config
    if launcher_detection.started_by_launcher(os.environ) and not config.pluginmanager.hasplugin(
        __name__
    ):
        _show_last_words(config)
        if session.testsfailed:  # the other ranks may have tests that wait for this one
            exits.report_failure("could not collect its tests.", pytest.ExitCode.INTERRUPTED)


def _show_last_words(config: pytest.Config) -> None:
    """A job ends without returning to pytest, which would take what it has captured with it."""
    capture = config.pluginmanager.get_plugin("capturemanager")

    def uncapture(message: str) -> None:
        if capture is not None:
            capture.suspend(in_=True)
            os.write(2, "\n".join(["", *filter(None, capture.read_global_capture())]).encode())
        if test := os.environ.get("PYTEST_CURRENT_TEST"):
            os.write(2, f"distfuse: the run ends in {test}\n".encode())

    launcher_detection.last_words.append(uncapture)
    config.add_cleanup(functools.partial(launcher_detection.last_words.remove, uncapture))
