"""Prints the times that `kernels.py --json` saved as Markdown tables, and plots the main suite.

python benchmarks/report.py results.json [--plot kernels.svg]
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Timing = dict[str, Any]

ENGINES = {"distfuse": "distfuse", "peer": "torch.compile"}


def shares(timing: Timing) -> dict[str, float]:
    """Returns the share of copy speed of each engine that ran."""
    return {name: timing["copy"] / timing[key] for key, name in ENGINES.items() if timing[key]}


def table(timings: Sequence[Timing]) -> str:
    sizes = list(dict.fromkeys(timing["size"] for timing in timings))
    cells: dict[str, dict[str, str]] = {}
    for timing in timings:
        text = " / ".join(f"{share:.2f}" for share in shares(timing).values())
        cells.setdefault(timing["workload"], {})[timing["size"]] = text
    rows = [["Workload", *sizes], ["---"] * (len(sizes) + 1)]
    rows += [[f"`{name}`", *(row.get(size, "") for size in sizes)] for name, row in cells.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(timings: Sequence[Timing], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure  # only the plot needs it

    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    workloads = [timing["workload"] for timing in timings]
    for name, marker in zip(ENGINES.values(), "ox"):
        axes.scatter([shares(t)[name] for t in timings], workloads, label=name, marker=marker)
    axes.axvline(1, color="grey", linewidth=0.5)
    axes.set(xlabel="Share of copy speed; a mark for each size", xlim=(0, None), title=machine)
    axes.invert_yaxis()
    axes.legend(loc="upper left")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path, help="where to save the plot; needs matplotlib")
    arguments = parser.parse_args()
    suites = json.loads(arguments.results.read_text())
    machine = suites.pop("machine")
    if arguments.plot and not suites.get("main"):
        parser.error(f"{arguments.results} has no times of the main suite to plot")
    for name, timings in suites.items():
        print(f"### {name}\n\n{table(timings)}\n")
    if arguments.plot:
        plot(suites["main"], machine, arguments.plot)


if __name__ == "__main__":
    main()
