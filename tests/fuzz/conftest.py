"""Reports which ops, schedulers and collectives the random programs have covered."""

from collections import Counter, defaultdict

from tests.fuzz.reference_ops import REFERENCE_OPS


def pytest_terminal_summary(terminalreporter):
    totals = defaultdict(Counter)
    for report in terminalreporter.stats.get("passed", []):
        for counts in (value for name, value in report.user_properties if name == "reached"):
            test = report.head_line.rstrip("-0123456789]").replace("[", " ").strip()
            totals[test].update(counts, programs=1)
    for test, counts in sorted(totals.items()):
        missed = [op for op in REFERENCE_OPS if not counts.pop(f"op {op}", 0)]
        terminalreporter.section(f"what {test} reached")
        terminalreporter.line(", ".join(f"{name}: {n}" for name, n in sorted(counts.items())))
        names = f"; not {', '.join(missed)}" if 0 < len(missed) < 20 else ""
        terminalreporter.line(
            f"{len(REFERENCE_OPS) - len(missed)} of {len(REFERENCE_OPS)} ops{names}"
        )
