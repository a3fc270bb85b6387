"""Runs scripts in fresh processes, to test what a cache carries from one process to the next."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_script(script, *arguments, ranks=None, **environ):
    """Returns what the script printed, and fails if it did not succeed."""
    launcher = [ROOT / "launch/mpirun.sh", "-np", str(ranks)] if ranks else []
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [*launcher, sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=180)
        finally:
            process.terminate()  # mpirun passes this on to its ranks, as it could not a kill
    assert process.returncode == 0, output
    return output
