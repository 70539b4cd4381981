"""Rows of a cache that hold nothing, or something other than their token's result."""

from collections.abc import Iterator

import torch

from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.observation import Observation, Probes, Remedy
from rope_bench._stages.stage import Bounded
from rope_bench._stages.store.oracle import FILLERS, Store
from rope_bench._stages.store.spec import page_count

_MOST_ROWS_MATCHED = 512


def _explain(store: Store, seen: Observation) -> Explanation | None:
    if seen.piece.tensor not in seen.case.store or seen.meets:
        return None
    return _unstored(store, seen) or _other_data(seen) or other_rows(seen)


def _remedies(store: Store, seen: Observation | None) -> Iterator[Remedy]:
    case = store.case
    # These draw other slots, which may leave slot 0 out by luck.
    if seen and _skips_slot_0(store, seen):
        return
    if case.slot_order == "all-padding":
        yield Remedy("cache", "when every slot is -1", {"slot_order": "scattered"})
    yield Remedy("cache", "when a slot is -1", {"padding": "none"})
    yield Remedy("cache", f"when the cache's layout is {case.cache_layout}", {"cache_layout": "dense"})
    yield Remedy("cache", f"when v is {case.v_dim} wide and k is {case.head_dim}", {"v_dim": 0})
    yield Remedy("cache", f"when the cache has {page_count(case):,} pages", {"spare_pages": 2})
    yield Remedy("cache", f"when pages hold {case.page} tokens, and not 16", {"page": 16})
    yield Remedy("cache", "on these slots, scattered from first to last", {"slot_order": "paged"})


PROBES = Probes(_explain, _remedies)


def _holds_filler(seen: Observation) -> bool:
    return bool((seen.output.double()[seen.wrong] == FILLERS[seen.piece.tensor]).all())


def _skips_slot_0(store: Store, seen: Observation) -> bool:
    """Some engines keep that slot for padding."""
    if seen.piece.tensor not in seen.case.store:
        return False
    slots = store.slots.view(seen.case.batch, seen.case.seq)[seen.piece.index[:2]]
    return slots[seen.wrong.flatten(2).any(2)].tolist() == [0] and _holds_filler(seen)


@probe
def _unstored(store: Store, seen: Observation) -> Explanation | None:
    name = seen.piece.tensor
    if _skips_slot_0(store, seen):
        return Explanation("cache", "slot-0", "it never stores the token whose slot is 0")
    if _holds_filler(seen):
        return seen.located("cache", "unstored", "it never stores {where}")
    if ((seen.got - seen.expected - FILLERS[name]).abs() <= 2)[seen.wrong].all():
        return Explanation("cache", "added", f"it adds {name} to what the cache held")
    return None


@probe
def _other_data(seen: Observation) -> Explanation | None:
    name, case, rotation = seen.piece.tensor, seen.case, seen.operation.rotation
    alike = "v" in case.store and not case.v_dim
    other = seen.piece._replace(tensor="v" if name == "k" else "k")
    if alike and seen.follows(rotation, seen.result_of(rotation, other)):
        return Explanation("cache", "swapped", f"{name}_cache gets the rows of {other.tensor}")
    if name == "v":
        if alike and seen.follows(rotation, rotation.step(other, Bounded(seen.x), seen.lenient)):
            return Explanation("cache", "v-rotated", "v is rotated, though it should only be stored")
        return None
    # Unless q is right, the rotation itself may be what is missing.
    if "q" not in seen.wrong_results and seen.follows(rotation, seen.given_to(rotation)):
        return Explanation("cache", "unrotated", "k is stored before it is rotated")
    if seen.result.path[0] is not rotation and seen.follows(rotation, Bounded(seen.x)):
        return Explanation("cache", "as-it-came", "k is stored as it came")
    return None


@probe
def other_rows(seen: Observation) -> Explanation | None:
    """Whether each wrong head holds the result of another head or token."""
    got, due, allowed = (
        x.flatten(0, 2)[:_MOST_ROWS_MATCHED] for x in (seen.got, seen.expected, seen.allowed)
    )
    wrong = seen.wrong.flatten(0, 2)[:_MOST_ROWS_MATCHED].any(1)
    matches = [((row - due).abs() <= allowed).all(1).any() for row in got[wrong]]
    if not matches or not torch.stack(matches).all():
        return None
    return seen.located("cache", "misplaced", "it stores the right rows in the wrong places: {where}")
