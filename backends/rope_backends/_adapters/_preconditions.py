"""Preconditions that several libraries share."""

from rope_backends._adapters._tensors import BATCH, SEQ, merges
from rope_bench import Case

# The axes that libraries restrict alike, where they append or attend.
WITH_A_CACHE: dict[str, tuple[object, ...]] = {
    "conjugate": (False,),
    "backward": (False,),
    "inplace": (False,),
    "out_layout": ("same",),
    "positions": ("offset", "sequence", "scattered", "shared", "upper", "boundary"),
    "sections": ("none",),
    "v_dim": (0,),
}


def why_not_plain_span(case: Case) -> str | None:
    """Most libraries rotate from channel 0, and write each pair where they read it."""
    if case.output_pairing != case.pairing:
        return "writes pairs as it reads them"
    return "rotates a leading span only" if case.rotary_start else None


def why_not_rows_of_tokens(case: Case) -> str | None:
    """Serving libraries take q and k as [tokens, heads, head_dim]."""
    if case.layout == "strided" or not merges(case, BATCH, SEQ):
        return "needs a channel stride of 1, and one stride between tokens"
    return None


def why_not_one_position(case: Case) -> str | None:
    """A library that looks up whole rows of a table cannot follow several position axes."""
    if case.source == "position-table" and case.sections != "none":
        return "takes one position for each token"
    return None
