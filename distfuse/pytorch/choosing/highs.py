"""Builds a mixed-integer linear program, and has HiGHS solve it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Sequence
from typing import Any

# A limit on time would let the ranks come to different answers. One on the search tree does not.
_OPTIONS: dict[str, Any] = {"output_flag": False, "mip_rel_gap": 1e-6, "mip_max_nodes": 50}
_TOLERANCE = 1e-6

Linear = dict[int, float]  # a coefficient for each variable


class IntegerProgram:
    """Its variables are numbered, and none is negative."""

    def __init__(self) -> None:
        self._is_binary: list[bool] = []
        self._rows: list[tuple[float, Linear, float]] = []

    def variable(self, *, is_binary: bool = False) -> int:
        self._is_binary.append(is_binary)
        return len(self._is_binary) - 1

    def equal(self, terms: Linear, value: float = 0) -> None:
        self._rows.append((value, terms, value))

    def at_most(self, terms: Linear, value: float = 0) -> None:
        self._rows.append((-math.inf, terms, value))

    def minimise(self, objective: Linear) -> Sequence[float] | None:
        """Returns the variables' values, or None if it finds none.

        The linear relaxation is several times as quick, and its optimum is usually whole. If not,
        branching first keeps to the binary variables that the relaxation uses.
        """
        if (relaxed := self._solve(objective, (), is_integer=False)) is None:
            return None
        binary = {x: relaxed[x] for x, is_binary in enumerate(self._is_binary) if is_binary}
        if all(abs(value - round(value)) < _TOLERANCE for value in binary.values()):
            return relaxed
        unused = {x for x, value in binary.items() if value < _TOLERANCE}
        return self._solve(objective, unused) or self._solve(objective, ())

    def _solve(
        self, objective: Linear, zeros: Container[int], *, is_integer: bool = True
    ) -> Sequence[float] | None:
        import highspy  # Only choosing needs it.

        problem, variables = highspy.HighsLp(), range(len(self._is_binary))
        lower, rows, upper = zip(*self._rows)
        problem.num_col_, problem.num_row_ = len(variables), len(rows)
        problem.col_cost_ = [objective.get(x, 0) for x in variables]
        problem.col_lower_ = [0] * len(variables)
        problem.col_upper_ = [0 if x in zeros else math.inf for x in variables]
        problem.row_lower_, problem.row_upper_ = [*lower], [*upper]
        kinds = highspy.HighsVarType.kContinuous, highspy.HighsVarType.kInteger
        problem.integrality_ = [kinds[x and is_integer] for x in self._is_binary]
        matrix = problem.a_matrix_
        matrix.format_ = highspy.MatrixFormat.kRowwise
        matrix.start_ = [*itertools.accumulate(map(len, rows), initial=0)]
        matrix.index_ = [x for row in rows for x in row]
        matrix.value_ = [x for row in rows for x in row.values()]
        solver = highspy.Highs()  # type: ignore[no-untyped-call]
        for option, value in _OPTIONS.items():
            solver.setOptionValue(option, value)
        solver.passModel(problem)
        solver.run()
        is_solved = solver.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible
        return solver.getSolution().col_value if is_solved else None
