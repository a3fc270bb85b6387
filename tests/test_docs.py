"""The Python code of the README and the manual.

A block that opens with a comment on how to launch it starts a program. Others continue one.
"""

import re
import sys

import pytest

from tests import jobs

BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LAUNCH = re.compile(r"# launch/mpirun.sh -np (\d+) python (.*?)(\w+\.py)\n")
IMPORTS = "import pytest\nimport torch\nimport distfuse as df\n"


def programs():
    for page in [jobs.ROOT / "README.md", *sorted(jobs.ROOT.glob("docs/*.md"))]:
        found = []
        for block in BLOCK.findall(page.read_text()):
            if LAUNCH.match(block) or not found:
                found.append("")
            found[-1] += block
        yield from (pytest.param(text, id=f"{page.stem}-{k}") for k, text in enumerate(found))


@pytest.mark.parametrize("text", [*programs()])
def test_it_runs(text, tmp_path, monkeypatch):
    name, command = "program.py", [sys.executable, "program.py"]
    if launch := LAUNCH.match(text):
        ranks, options, name = launch.groups()
        command = jobs.under("mpirun", [sys.executable, *options.split(), name], ranks)
    (tmp_path / name).write_text(IMPORTS + text)
    monkeypatch.chdir(tmp_path)
    result = jobs.run(command, PYTEST_PLUGINS="distfuse.pytest_plugin")
    assert result.returncode == 0, result.stdout + result.stderr
