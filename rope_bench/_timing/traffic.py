"""The bytes that a job needs to move, whatever a kernel really does. docs/timing.md states the formula."""

from rope_bench._cases.case import ITEM_SIZES, table_dtype
from rope_bench._inputs.problem import Problem


def needed_bytes(problem: Problem) -> int:
    case, tokens = problem.case, problem.case.batch * problem.case.seq
    moved = tokens * (case.heads + case.k_heads) * (case.rotary_dim if case.inplace else case.head_dim)
    read = moved // max(case.seq, 1) if case.layout == "expanded" else moved
    by_position = case.source in ("position-table", "angles")
    # Positions that only count the tokens need not be read at all.
    positions = problem.positions.numel() * 8 if by_position and case.positions != "sequence" else 0
    return (read + moved) * ITEM_SIZES[case.dtype] + _factor_bytes(problem) + positions


def _factor_bytes(problem: Problem) -> int:
    case, tokens = problem.case, problem.case.batch * problem.case.seq
    if case.source == "angles":
        return problem.pairs * 8
    if case.source == "position-table":
        rows_by_axis = [len(axis.unique()) for axis in problem.positions]
        entries = sum(rows_by_axis[axis] for axis in problem.pair_axis.tolist())
    else:
        rows = {"table": case.seq, "one-row": 1, "head-table": tokens * case.heads, "full-table": 2 * tokens}
        entries = rows.get(case.source, tokens) * problem.pairs
    return 2 * entries * ITEM_SIZES[table_dtype(case)]
