"""Where a wrong output's data comes from, found by feeding the kernel impulses."""

import torch

from rope_bench._operands.memory import Guarding
from rope_bench._stages.explanation import Explanation, numbered, probe
from rope_bench._stages.rotation.probes.pairs import Pairs
from rope_bench._stages.stage import Bounded

_NOT_BY_CHANCE = 12  # wrong elements


@probe
def missing_values(seen: Pairs) -> Explanation | None:
    """Elements that the kernel never wrote, or made from memory that is not its input."""
    stray = seen.wrong & seen.got.isnan()
    if stray.any() and seen.rerun:
        if not seen.run(Guarding(zero_poison=True)).double()[stray].isnan().all():
            found = seen.located("unwritten", "never-written", "it never writes {where}")
            if seen.wrong[..., seen.in_span].any():
                return found
            return found.qualified("outside", after="; channels that do not rotate must be copied")
        if not seen.run(Guarding(zero_canaries=True)).double()[stray].isnan().all():
            sentence = "it computes {where} from memory outside the tensors that it was given"
            return seen.located("out-of-bounds", "reads-outside", sentence)
    if (seen.output.double()[seen.wrong] == 0).all():
        return seen.located("unwritten", "zeros", "it leaves {where} at zero")
    return None


@probe
def unrotated(seen: Pairs) -> Explanation | None:
    """Wrong elements that all keep their input values."""
    kept = (
        seen.got == seen.x if seen.is_linear else (seen.got - seen.as_seen(seen.x)).abs() <= 2 * seen.allowed
    )
    if not kept[seen.wrong].all():
        return None
    moved = seen.by_pair(~kept, torch.logical_or)
    wrong_pairs = seen.by_pair(seen.wrong, torch.logical_or).flatten(0, 2).any(0)
    # Errors as small as rounding's still tell, if those pairs never change a bit.
    never_move = seen.is_linear and seen.wrong.sum() >= _NOT_BY_CHANCE and not moved[..., wrong_pairs].any()
    if not (seen.gross.any() or (never_move and wrong_pairs.any())):
        return None
    # A slow pair can look right although it stood still, but a fast one cannot.
    if moved[seen.wrong.any(-1)].any():
        pairs = numbered("pair", wrong_pairs.nonzero()[:, 0].tolist())
        scaled = seen.case.source == "angles" and seen.case.scaling != "none"
        return Explanation(
            "frequency" if scaled else "span",
            "still-pairs",
            f"it does not rotate {pairs} of {len(wrong_pairs)}",
        )
    by_zero = seen.located("position", "by-zero", "it turns {where} by zero, as if at position 0")
    if not (seen.is_linear and seen.rerun):
        # A decoding step that stands still in every head has most likely lost its offset.
        is_step = seen.case.seq == 1 or (seen.is_decoding and bool(moved.any()))
        if is_step and seen.is_linear and seen.covers(2):
            return by_zero
        return seen.located("unwritten", "unrotated", "it does not rotate {where}")
    # A turn by zero still carries a NaN over to its partner; a skipped pair does not.
    marked = seen.input.clone()
    marked[..., seen.rotation.reads[0]] = torch.nan
    if seen.run(x=marked)[..., seen.rotation.writes[1]][seen.wrong.any(-1)].isnan().all():
        return by_zero
    return seen.located("unwritten", "skipped", "it skips {where}: the input values stay as they were")


@probe
def changes_outside_the_span(seen: Pairs) -> Explanation | None:
    outside = seen.wrong & ~seen.in_span
    # A later stage that works on whole heads spreads any wrong pair over them.
    if not outside.any() or any(not stage.casts for stage in seen.after(seen.rotation)):
        return None
    channels = numbered("channel", outside.flatten(0, 2).any(0).nonzero()[:, 0].tolist())
    gain = (seen.got / seen.x)[outside]
    if ((gain - 1).abs() <= 2.0**-7).all():
        sentence = f"it rounds {channels}, which must be copied bit for bit"
        return Explanation("arithmetic-precision", "rest-rounded", sentence)
    if ((gain / gain.median() - 1).abs() <= 2.0**-6).all():
        sentence = (
            f"it scales {channels} by {float(gain.median()):.4g}; only the rotated span takes the magnitude"
        )
        return Explanation("magnitude", "rest-scaled", sentence)
    return Explanation("span", "rest-changed", f"it changes {channels}, outside the rotated span")


def _keeps_its_result(seen: Pairs, output: torch.Tensor) -> bool:
    return torch.allclose(
        output.double()[seen.worst], seen.output.double()[seen.worst], 1e-3, 0, equal_nan=True
    )


def _stays_in_its_pair(seen: Pairs, channel: int) -> bool:
    """Whether the right result of an impulse does. Another stage may add to it, or spread it."""
    impulse = torch.zeros_like(seen.x)
    impulse[..., channel] = 1
    due = seen.result.compare_from(seen.piece, Bounded(impulse), seen.result.path, seen.evidence).expected
    return int((due != 0).flatten(0, 2).any(0).sum()) <= 2


@probe
def other_sources(seen: Pairs) -> Explanation | None:
    """Data that reaches an output from another head, or from a channel that is not its partner."""
    if not seen.rerun:
        return None
    alone = torch.zeros_like(seen.input)
    alone[seen.worst] = seen.input[seen.worst]
    if not seen.result.least_piece and not _keeps_its_result(seen, seen.run(x=alone)):
        name, other = ("q", "k") if seen.piece.tensor == "q" else ("k", "q")
        if _keeps_its_result(seen, seen.run(x=seen.input, kept=name)):
            return seen.located(
                "layout", "other-rows", "it fills {where} from another token's or head's data"
            )
        return seen.located("layout", "other-tensor", f"it fills {{where}} from the data of {other}")
    channel = torch.arange(seen.case.head_dim)
    pairs = seen.by_pair(seen.wrong, torch.logical_or).flatten(0, 2).any(0).nonzero()[:, 0].tolist()
    for pair in dict.fromkeys(pairs[:2] + pairs[-1:]):
        due = {int(channel[part][pair]) for part in seen.rotation.writes}
        for source in (int(channel[part][pair]) for part in seen.rotation.reads):
            reached = set((seen.response(source) != 0).flatten(0, 2).any(0).nonzero()[:, 0].tolist())
            if (reached - due or not reached) and _stays_in_its_pair(seen, source):
                target = numbered("output channel", reached) if reached else "no output"
                sentence = f"input channel {source} reaches {target}, not {numbered('channel', due)}"
                across = seen.case.partial and not all(seen.in_span[c] for c in reached)
                return Explanation(
                    "span" if across else "pairing", "misrouted" if reached else "dropped", sentence
                )
    return None


@probe
def other_matrices(seen: Pairs) -> Explanation | None:
    """Each pair's own 2 × 2 matrix, for a kernel that keeps to its pairs but does not rotate them."""
    if not (seen.is_linear and seen.rerun):
        return None
    first, second = seen.rotation.writes
    from_u, from_v = map(seen.response, seen.rotation.reads)
    c1, s1, c2, s2 = from_u[..., first], -from_v[..., first], from_v[..., second], from_u[..., second]
    if not seen.explained_by(seen.written(seen.u * c1 - seen.v * s1, seen.u * s2 + seen.v * c2)):
        return None
    factors, near = list(zip((c1, s1, c2, s2), seen.factors, strict=True)), 2.0**-6 * seen.rotation.magnitude
    gains = [float((got * due).sum() / due.expand_as(got).square().sum()) for got, due in factors]
    if all((got - gain * due).abs().max() <= near for (got, due), gain in zip(factors, gains, strict=True)):
        sentence = f"it takes {gains[0]:.4g} times the right cosine and {gains[1]:.4g} times the right sine"
        if abs(gains[0] - gains[2]) + abs(gains[1] - gains[3]) > 2.0**-6:
            sentence += (
                f" in a pair's first output, but {gains[2]:.4g} and {gains[3]:.4g} times in its second"
            )
        return Explanation("direction" if min(gains) < -0.5 else "magnitude", "other-gains", sentence)
    if seen.case.source != "full-table" and ((c1 - c2).abs() + (s1 - s2).abs()).max() > near:
        return Explanation("pairing", "two-angles", "a pair's two outputs get different angles")
    return None
