"""The Python code of the README and the manual.

A block that opens with a comment on how to launch it starts a program. Others continue one.
"""

import re
import sys

import pytest

from distfuse.hardware import H100_CLUSTER
from distfuse.mesh.partition import partition, spmd_program
from distfuse.mesh.partition_types import MeshCoordinates
from tests import jobs

BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
LAUNCH = re.compile(r"# (?:launch/mpirun.sh -np (\d+) )?python (.*?)(\w+\.py)\n")
IMPORTS = "import pytest\nimport torch\nimport distfuse as df\n"
ARCHITECTURE = jobs.ROOT / "docs/architecture.md"
PAGES = sorted([*jobs.ROOT.glob("*.md"), *jobs.ROOT.glob("docs/*.md")])
ADDED_BY_EXAMPLE = ["codegen/schedulers/short_rows.py"]  # in CONTRIBUTING.md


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
    if (launch := LAUNCH.match(text)) and launch[1]:
        ranks, options, name = launch.groups()
        command = jobs.under("mpirun", [sys.executable, *options.split(), name], ranks)
    (tmp_path / name).write_text(IMPORTS + text)
    monkeypatch.chdir(tmp_path)
    result = jobs.run(command, PYTEST_PLUGINS="distfuse.pytest_plugin")
    assert result.returncode == 0, result.stdout + result.stderr


def walkthrough():
    """The program of docs/architecture.md in each IR, in the order of that page's listings."""
    scope = {}
    exec(compile(BLOCK.search(ARCHITECTURE.read_text())[1], "example.py", "exec"), scope)
    fd, mesh, inputs = scope["fd"], scope["mesh"], scope["inputs"]
    graph = fd._built().fusion.definition.abstract_graph
    listings = [
        fd.fusion_ir(),
        spmd_program(graph, (mesh,), H100_CLUSTER),
        partition(graph, MeshCoordinates((mesh,), {mesh: (0,)}), H100_CLUSTER).graph,
        fd.explain(inputs),
        fd.scheduled_fusion_ir_for(inputs).partition("\n\n")[2],
        fd.cuda_code_for(inputs),
    ]
    return [f"{str(text).strip()}\n" for text in listings]


@pytest.mark.usefixtures("empty_cache")
def test_the_walkthrough_shows_what_is_printed():
    shown = re.findall(r"^```text\n(.*?)^```$", ARCHITECTURE.read_text(), re.DOTALL | re.MULTILINE)
    assert shown == walkthrough()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_paths_lead_somewhere(page):
    text = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
    files = [str(x) for folder in ("distfuse", "tests") for x in (jobs.ROOT / folder).rglob("*")]
    for name in re.findall(r"`(\w+/[\w/]+\.(?:py|cuh))`", text):
        is_known = (jobs.ROOT / name).exists() or any(x.endswith(f"/{name}") for x in files)
        assert is_known or name in ADDED_BY_EXAMPLE, name
