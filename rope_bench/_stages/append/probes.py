"""New rows of a cache that hold something other than their results, and queries at other positions."""

from collections.abc import Iterator

import torch

from rope_bench._stages.append.history import FILLERS
from rope_bench._stages.append.oracle import Append
from rope_bench._stages.append.spec import cache_pages
from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.observation import Observation, Probes, Remedy
from rope_bench._stages.stage import Bounded
from rope_bench._stages.store.probes import other_rows

_BARELY_WRONG = 2.0  # times the bound


def _explain(append: Append, seen: Observation) -> Explanation | None:
    if seen.meets:
        return None
    if seen.piece.tensor == "q":
        return None if "k" in seen.wrong_results else other_query_positions(append, seen)
    return _unstored(seen) or _other_data(seen) or other_rows(seen) or _changed(seen)


def _remedies(append: Append, seen: Observation | None) -> Iterator[Remedy]:
    case = append.case
    if seen and (seen.compared_under(seen.contract).ratio < _BARELY_WRONG).all():
        return  # another case has other data, and may pass by chance
    yield Remedy("cache", f"when the cache's layout is {case.cache_layout}", {"cache_layout": "dense"})
    if not (seen and seen.result.indirect):
        advice = "`when=lambda case: not case.v_dim` leaves such cases out"
        yield Remedy(
            "cache", f"when v is {case.v_dim} wide and k is {case.head_dim} ({advice})", {"v_dim": 0}
        )
    yield Remedy("cache", f"when the cache has {cache_pages(case)[0]:,} pages", {"spare_pages": 2})
    pages = f"when the page size is {case.page}, and not 16"
    if any(start % case.page + case.seq > case.page for start in append.starts):
        pages = f"when the page size is {case.page}, and a row's new tokens cross a page's edge"
    yield Remedy("cache", pages, {"page": 16})
    if not case.spare_places:
        # More places bring more rows of the tables, so those are tried alone first.
        cause = "position" if seen else "out-of-bounds"
        more_rows: dict[str, object] = {"spare_rows": case.spare_rows + case.seq + 8}
        yield Remedy(cause, "when the tables have no rows to spare", more_rows)
        yield Remedy("cache", "when a row fills its cache", {"spare_places": 3})


PROBES = Probes(_explain, _remedies)


@probe
def _unstored(seen: Observation) -> Explanation | None:
    name = seen.piece.tensor
    if (seen.output.double()[seen.wrong] == FILLERS[name]).all():
        return seen.located("cache", "unstored", "it never stores {where}")
    if seen.follows(seen.operation.stages[-1], Bounded(seen.expected + FILLERS[name], seen.allowed + 1e-30)):
        return Explanation("cache", "added", f"it adds {name} to what the cache held")
    return None


@probe
def _other_data(seen: Observation) -> Explanation | None:
    name, case, rotation = seen.piece.tensor, seen.case, seen.operation.rotation
    if name == "v" and case.v_dim:
        return None
    given, other = seen.given_to(rotation), seen.piece._replace(tensor="v" if name == "k" else "k")
    if not case.v_dim and seen.follows(rotation, seen.result_of(rotation, other)):
        return Explanation("cache", "swapped", f"{name}_cache gets the rows of {other.tensor}")
    if rotation not in seen.result.path:
        if seen.follows(rotation, rotation.step(seen.piece, given, seen.lenient)):
            why = "it should only be stored" if name == "v" else 'it declares cache_holds="unrotated"'
            return Explanation("cache", f"{name}-rotated", f"{name} is rotated, though {why}")
        return None
    # If q comes back wrong too, the rotation itself may be what is missing.
    q_is_wrong = "q" in seen.wrong_results and not seen.operation.results["q"].indirect
    if not q_is_wrong and seen.follows(rotation, given):
        advice = 'if that is intended, declare cache_holds="unrotated"'
        return Explanation("cache", "unrotated", f"k is stored before it is rotated; {advice}")
    return None


def _changed(seen: Observation) -> Explanation | None:
    if seen.result.path:
        return None
    return seen.located("cache", "changed", "it does not store {where} as it came")


@probe
def other_query_positions(append: Append, seen: Observation) -> Explanation | None:
    """q alone is wrong. Each guess goes through the later stages, so q itself need not be seen."""
    rotation = seen.operation.rotation
    for positions, key, sentence in _query_rules(append):
        moved = rotation.moved_to(positions.expand_as(append.positions)[None])
        if seen.follows(rotation, moved.step(seen.piece, seen.given_to(rotation), seen.lenient)):
            return Explanation("position", f"queries-{key}", sentence)
    return None


def _query_rules(append: Append) -> Iterator[tuple[torch.Tensor, str, str]]:
    case, own = append.case, append.positions
    first, index = own[:, :1], torch.arange(case.seq, device=own.device)[None]
    start = "L" if append.appends else "L - seq"
    if case.causal:
        yield first, "one-row-masked", f"under a mask too, every query turns as at position {start}"
    elif case.unmasked_queries == "own":
        advice = 'if that is intended, declare unmasked_queries="one-row"'
        yield first, "one-row", f"without a mask, every query turns as at position {start}; {advice}"
    else:
        declared = 'though it declares unmasked_queries="one-row"'
        yield own, "own", f"without a mask, query i turns as at position {start} + i, {declared}"
        own, index = first, index[:, :1]
    or_else = ", or by the length of batch row 0" if case.batch > 1 and not append.starts[0] else ""
    yield index, "by-index", f"queries turn by their index in the call, as if the caches were empty{or_else}"
    for shift in dict.fromkeys((1, -1, case.seq, -case.seq)):
        sentence = f"the queries' positions are off by {shift:+}"
        yield own + shift, "shifted", sentence
        yield (own + shift).clamp(0, max(case.max_position, case.seq - 1)), "shifted", sentence
    yield own[:1], "row-0", "the queries of every batch row turn by the length of row 0"
    yield own.amax(0), "longest-row", "the queries of every batch row turn by the length of the longest"
    yield append.positions[:, -1:], "last", "every query turns as the last one should"
