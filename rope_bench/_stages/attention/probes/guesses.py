"""Known mistakes in the mask, the scale, the heads and the cached keys, each tried in the oracle."""

import itertools
from collections.abc import Iterator

import torch

from rope_bench._cases.resolve import vary
from rope_bench._operands.operand import Piece
from rope_bench._stages.append.oracle import turned
from rope_bench._stages.append.spec import capacity
from rope_bench._stages.attention.oracle import Attention, Row
from rope_bench._stages.explanation import Explanation, probe
from rope_bench._stages.observation import Observation
from rope_bench._stages.rotation.oracle import Rotation
from rope_bench._stages.rotation.probes.frequencies import misreadings
from rope_bench._stages.stage import Bounded, rounded_once
from rope_reference._pairs import other_pairing

_Guesses = Iterator[tuple[Row, Explanation]]
_MOST_QUERIES = 8


class WrongRow:
    """A few queries of the longest wrong batch row, which tells the most mistakes apart."""

    def __init__(self, stage: Attention, seen: Observation) -> None:
        self.stage, self.seen, self.case = stage, seen, seen.case
        rows, tokens, heads = seen.piece.index
        wrong = seen.wrong.flatten(2).any(2)  # [rows, tokens]
        wrong_rows = rows.start + wrong.any(1).nonzero()[:, 0]
        self.index: int = max(wrong_rows.tolist(), key=lambda row: stage.append.starts[row])
        self.start = stage.append.starts[self.index]
        first_wrong = tokens.start + int(wrong[self.index - rows.start].nonzero()[0])
        first = first_wrong - first_wrong % _MOST_QUERIES
        self.tokens = slice(first, min(first + _MOST_QUERIES, self.case.seq))
        self.piece = seen.piece._replace(index=(slice(self.index, self.index + 1), self.tokens, heads))
        self.given = seen.given_to(stage, self.piece)
        self.right = stage.row(self.piece, 0, self.given, seen.lenient)
        self.output = seen.evidence.outputs(self.piece)[0]
        self.places = torch.arange(self.right.seen.shape[1], device=stage.device)

    def follows(self, guess: Row) -> bool:
        """A query that sees no place is left out."""
        due = Bounded(*self.stage.attended(guess, self.seen.lenient.contract))
        ratio = rounded_once(due, self.output).ratio[guess.seen.any(1)]
        return bool(ratio.numel() and (ratio <= 1).all())

    def with_caches(self, row: int, count: int, rotation: Rotation | None, shift: int = 0) -> Row:
        """With so many places of that row, and their keys turned by this rotation."""
        keys, values = (self.stage.cached(name, row, count, self.seen.lenient) for name in "kv")
        if rotation:
            positions = torch.arange(count, device=self.stage.device) + shift
            keys = turned(rotation, keys, positions, self.seen.lenient.contract)
        assert keys.error is not None
        return self.right._replace(keys=keys.value, key_error=keys.error, values=values.value)

    @property
    def of_keys(self) -> Rotation | None:
        """The rotation that attention gives the cached keys, if they are held unrotated."""
        return self.stage.rotation if self.case.cache_holds == "unrotated" else None


@probe
def other_attention(stage: Attention, seen: Observation) -> Explanation | None:
    row = WrongRow(stage, seen)
    kinds = (_masks, _scales, _sources, _keys, _new_tokens, _rotations)
    guesses = itertools.chain.from_iterable(kind(row) for kind in kinds)
    return next((found for guess, found in guesses if row.follows(guess)), None)


@probe
def still_pairs(stage: Attention, seen: Observation) -> Explanation | None:
    """The slowest pairs turn so little that q cannot be worked out well enough to tell."""
    case, rotation = seen.case, stage.rotation
    if seen.after(rotation) != [stage]:
        return None
    row = WrongRow(stage, seen)
    given_q = seen.given_to(rotation, row.piece).value[0]
    held_keys = row.with_caches(row.index, len(row.places), None).keys
    # A scaling may mean to slow these pairs. The probes of a visible q name the same causes.
    cause = "frequency" if case.source == "angles" and case.scaling != "none" else "span"
    for count in range(1, rotation.pairs):
        guess = row.right._replace(q=_with_still_pairs(rotation, row.right.q, given_q, count))
        guesses = {"q": guess}
        if row.of_keys:
            keys = _with_still_pairs(rotation, row.right.keys, held_keys, count)
            guesses |= {
                "q and the keys": guess._replace(keys=keys),
                "the keys": row.right._replace(keys=keys),
            }
        for where, guess in guesses.items():
            if row.follows(guess):
                pairs = f"the slowest {count} of {rotation.pairs} pairs"
                sentence = f"judging by the output, it does not rotate {pairs} in {where}"
                return Explanation(cause, "still-pairs+hidden", sentence)
    return None


def _with_still_pairs(
    rotation: Rotation, rotated: torch.Tensor, given: torch.Tensor, count: int
) -> torch.Tensor:
    """The last `count` pairs are put back as they were given."""
    rotated = rotated.clone()
    for read, written in zip(rotation.reads, rotation.writes, strict=True):
        rotated[..., written][..., -count:] = given[..., read][..., -count:]
    return rotated


def _masks(row: WrongRow) -> _Guesses:
    case, append, end = row.case, row.stage.append, row.start + row.case.seq
    whole = row.with_caches(row.index, capacity(case), row.of_keys)
    place = torch.arange(capacity(case), device=append.device)
    own = append.positions[row.index, row.tokens, None]
    last = own if case.causal else torch.full_like(own, end - 1)
    masks = [
        (place < end, "unmasked", "queries see later tokens: the mask is not applied"),
        (place <= own, "masked", "it masks later tokens, though causal is false"),
        (place <= own - row.start, "top-left", "query i sees places 0 to i: the mask leaves out the length"),
        (place <= last + 1, "one-more", "each query sees one place too many"),
        ((place <= last + 1) & (place < end), "one-more", "each query sees one place too many"),
        (place < last, "one-fewer", "each query misses the last place that it should see"),
        ((place < last) | (place == 0), "one-fewer", "each query misses the last place that it should see"),
        (place < row.start, "history-only", "queries do not see the new tokens"),
        ((place <= last) & (place >= row.start), "new-only", "queries do not see the history"),
        ((place <= last) & (place > 0), "no-first", "queries do not see place 0"),
        (place >= 0, "whole-cache", "queries see the whole cache, past the row's end"),
        (
            place <= last + max(append.starts) - row.start,
            "longest-row",
            "every row takes the longest's length",
        ),
        (place <= last + append.starts[0] - row.start, "row-0", "every row takes the length of row 0"),
    ]
    for seen, key, sentence in masks:
        yield whole._replace(seen=seen.expand(len(own), -1)), Explanation("attention", key, sentence)


def _scales(row: WrongRow) -> _Guesses:
    case, right = row.case, row.right
    scales = [
        (case.head_dim**-0.5, "usual-scale", "softmax_scale is ignored"),
        (1.0, "unscaled", "the scores are not scaled"),
        (case.rotary_dim**-0.5, "scale-of-span", "the scores are scaled by 1 ÷ √rotary_dim"),
        (right.values.shape[-1] ** -0.5, "scale-of-v", "the scores are scaled by 1 ÷ √(v's width)"),
        (right.scale**2, "scaled-twice", "the scores are scaled twice"),
    ]
    for scale, key, sentence in scales:
        if scale != right.scale:
            yield right._replace(scale=scale), Explanation("attention", key, sentence)


def _sources(row: WrongRow) -> _Guesses:
    case, right, append = row.case, row.right, row.stage.append
    head = torch.arange(case.heads, device=append.device)
    heads = [
        (head % case.k_heads, "heads-alternate", "head h reads key head h % k_heads, not that of its group"),
        (head * 0, "first-head", "every head reads key head 0"),
    ]
    for read, key, sentence in heads if case.k_heads > 1 else ():
        keys, key_error, values = (x[:, read] for x in (right.keys, right.key_error, right.values))
        guess = right._replace(keys=keys, key_error=key_error, values=values)
        yield guess, Explanation("attention", key, sentence)
    if row.index:
        found = Explanation("attention", "first-row", "every batch row reads the caches of row 0")
        yield row.with_caches(0, len(row.places), row.of_keys), found


def _new_tokens(row: WrongRow) -> _Guesses:
    """The caches end up right, but attention takes the new tokens from elsewhere."""
    stage, append, right = row.stage, row.stage.append, row.right
    if not append.appends:
        return
    keys, values = (append.before[name][append.located(row.index, row.places)].double() for name in "kv")
    if row.of_keys:
        keys = turned(row.of_keys, Bounded(keys), row.places, row.seen.lenient.contract).value
    found = Explanation("attention", "before-append", "it reads the caches before the new tokens are in them")
    yield right._replace(keys=keys, values=values), found
    new = slice(0, len(row.places) - row.start)
    piece = Piece("k", (slice(row.index, row.index + 1), new, slice(0, row.case.k_heads)))
    keys = torch.cat([right.keys[: row.start], row.seen.given_to(stage.rotation, piece).value[0]])
    found = Explanation("attention", "new-keys-as-given", "queries meet the new keys unrotated")
    yield right._replace(keys=keys), found


def _keys(row: WrongRow) -> _Guesses:
    rotation, count, right = row.stage.rotation, len(row.places), row.right
    old = (row.places < row.stage.append.lengths[row.index])[:, None, None]

    def mixed(history: Row, new: Row) -> Row:
        keys, error = history.keys.where(old, new.keys), history.key_error.where(old, new.key_error)
        return right._replace(keys=keys, key_error=error)

    if not row.of_keys:
        if row.case.source not in ("position-table", "angles"):
            return
        advice = 'if the cache holds them unrotated, declare cache_holds="unrotated"'
        found = Explanation("cache", "rotated-again", f"the cached keys are rotated again; {advice}")
        yield (again := row.with_caches(row.index, count, rotation)), found
        yield mixed(again, right), found
        return
    as_held = row.with_caches(row.index, count, None)
    sentence = 'the cached keys are not rotated, though it declares cache_holds="unrotated"'
    for guess in (as_held, mixed(as_held, right)):
        yield guess, Explanation("cache", "never-rotated", sentence)
    for shift in (1, -1):
        found = Explanation("position", "keys-shifted", f"the keys' positions are off by {shift:+}")
        yield row.with_caches(row.index, count, rotation, shift), found
    found = Explanation("position", "keys-from-start", "the keys' positions count from the first query's")
    yield row.with_caches(row.index, count, rotation, row.start), found


def _rotations(row: WrongRow) -> _Guesses:
    """Where no cache shows a rotated key, a mistake may lie in the keys as well as in q."""
    case, seen, stage = row.case, row.seen, row.stage
    if not row.of_keys:
        return
    pairing = other_pairing(case.pairing)
    others = [
        (vary(case, conjugate=not case.conjugate), "direction", "sine-flipped", "pairs turn the wrong way"),
        (vary(case, pairing=pairing, output_pairing=pairing), "pairing", pairing, f"its pairs are {pairing}"),
        (vary(case, rotary_dim=1.0, rotary_start=0), "span", "whole-head", "it rotates the whole head"),
        *((other, "frequency", key, words) for other, key, words in misreadings(case)),
    ]
    for other, cause, key, sentence in others:
        if other is None:
            continue
        rotation = Rotation(other, stage.append.oracle, stage.draw)
        stage.append.join([rotation])
        of_keys = row.with_caches(row.index, len(row.places), rotation)
        q, error = rotation.step(row.piece, seen.given_to(stage.rotation, row.piece), seen.lenient)
        assert error is not None
        yield of_keys._replace(q=q[0], q_error=error[0]), Explanation(cause, key, sentence)
        yield of_keys, Explanation(cause, f"{key}+keys", f"in the keys alone, {sentence}")
