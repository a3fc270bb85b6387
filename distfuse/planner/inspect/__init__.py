"""Analyses of finished host programs, behind `fd.explain` and the other inspection calls.

Nothing here changes a plan, and the package is imported only on first use.

- `estimates`: time and peak memory, by the cost model.
- `work`: the time of one kernel or library call within a whole step, and the host's.
- `memory`: follows a program's buffers from their allocation to their release.
- `summary`: the totals of one program or of several.
- `report`, `dot`: a program as text, and as a Graphviz graph.
- `verify`: a check that the ranks' programs match and cannot deadlock.
"""
