"""Rows of a cache that hold nothing, or something other than their token's result."""

import torch

from rope_bench._stages.explanation import Explanation
from rope_bench._stages.observation import Observation
from rope_bench._stages.stage import Bounded
from rope_bench._stages.store.stage import FILLERS, Store

_MOST_ROWS_MATCHED = 512


def explain_store(store: Store, seen: Observation) -> Explanation | None:
    sentence = _unstored(store, seen) or _other_data(seen) or _other_rows(seen)
    return Explanation("cache", sentence) if sentence else None


def _unstored(store: Store, seen: Observation) -> str:
    name = seen.piece.tensor
    if store.holds_filler(seen):
        return f"it never stores {'the token whose slot is 0' if store.skips_slot_0(seen) else seen.where()}"
    added = (seen.got - seen.expected - FILLERS[name]).abs() <= 2
    return f"it adds {name} to what the cache held" if added[seen.wrong].all() else ""


def _other_data(seen: Observation) -> str:
    name, operation, case = seen.piece.tensor, seen.operation, seen.case
    rotation, alike = operation.rotation, "v" in case.store and not case.v_dim
    other = seen.piece._replace(tensor="v" if name == "k" else "k")
    if alike and seen.follows(rotation, seen.result_of(rotation, other)):
        return f"{name}_cache gets the rows of {other.tensor}"
    if name == "v":
        turned = alike and seen.follows(rotation, rotation.step(other, Bounded(seen.x), seen.loosest))
        return "v is rotated, though it should only be stored" if turned else ""
    # Unless q is right, the rotation itself may be what is missing.
    if "q" not in seen.spoiled and seen.follows(rotation, seen.given_to(rotation)):
        return "k is stored before it is rotated"
    return "k is stored as it came" if case.norm != "none" and seen.follows(rotation, Bounded(seen.x)) else ""


def _other_rows(seen: Observation) -> str:
    """Whether each wrong head holds the result of another head or token."""
    got, due, allowed = (
        x.flatten(0, 2)[:_MOST_ROWS_MATCHED] for x in (seen.got, seen.expected, seen.allowed)
    )
    wrong = seen.wrong.flatten(0, 2)[:_MOST_ROWS_MATCHED].any(1)
    matches = torch.stack(
        [((row - due).abs() <= allowed).all(1).any() for row in got[wrong]] or [wrong.any()]
    )
    if not matches.all():
        return ""
    return f"it stores the right rows in the wrong places: {seen.where()}"
