"""Attention's step of the oracle, one batch row at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from rope_bench._operands.layouts import dense
from rope_bench._operands.operand import Operand, Piece, Role
from rope_bench._stages.append.oracle import Append, turned
from rope_bench._stages.attention.spec import SCALES
from rope_bench._stages.rotation.oracle import Rotation
from rope_bench._stages.stage import Bounded, Contract, Evidence, Result, Stage
from rope_reference._attention import Softmax, softmax
from rope_reference._bound import FORMATS, arithmetic_dtype, stored

_TF32_PRECISION = 10  # it has 11 bits, but the rest may be cut off


class Row(NamedTuple):
    """One batch row as attention meets it, in float64. Each tensor is [..., tokens, heads, width]."""

    q: torch.Tensor
    q_error: torch.Tensor
    keys: torch.Tensor
    key_error: torch.Tensor
    values: torch.Tensor
    seen: torch.Tensor  # [queries, places]
    scale: float


def by_key_head(q: torch.Tensor, key_heads: int) -> torch.Tensor:
    """From [..., tokens, heads, width] to [..., key heads, tokens × group, width]."""
    return torch.unflatten(q, -2, (key_heads, -1)).transpose(-4, -3).flatten(-3, -2)


def by_token(x: torch.Tensor, tokens: int) -> torch.Tensor:
    """The reverse."""
    return torch.unflatten(x, -2, (tokens, -1)).transpose(-4, -3).flatten(-3, -2)


def _small(k: Operand, piece: Piece) -> torch.Tensor:
    """New keys mix q's channels. Small ones do little to blur what the history shows of each."""
    assert k.values is not None
    return k.values(piece) / 4


class Attention(Stage):
    name = "attention"
    follows = ("data", "positions", "tables", "weights")  # all that the stages which it joins may follow
    mixes = True

    def join(self, earlier: Sequence[Stage]) -> None:
        self.append = next(stage for stage in earlier if isinstance(stage, Append))
        self.rotation = next(stage for stage in earlier if isinstance(stage, Rotation))
        self.scale = SCALES[self.case.score_scale] * self.case.head_dim**-0.5
        self._shape = (self.case.batch, self.case.seq, self.case.heads, self.case.v_dim or self.case.head_dim)
        # The output's bits may vary, so each repeat of a call is judged anew. The oracle's result is kept.
        self._known: dict[str, tuple[torch.Tensor, Bounded]] = {}
        self._known_for: object = None

    def settings(self) -> Mapping[str, float]:
        return {"softmax_scale": self.scale}

    def operands(self, earlier: Mapping[str, Operand]) -> Iterator[Operand]:
        q, view = earlier["q"], dense(self._shape)
        out = earlier.get("q_out") if view.shape == q.placement.shape else None
        out = out or Operand("q_out", Role.WRITTEN, q.dtype, view)
        yield replace(out, needed=partial(int, out.size), label="the output")
        yield replace(q, needed=partial(int, q.size))
        if self.case.history == "pairs":
            yield replace(earlier["k"], values=partial(_small, earlier["k"]))
        tokens = sum(self.append.starts) + self.case.batch * self.case.seq
        for cache in (earlier["k_cache"], earlier["v_cache"]):
            yield replace(cache, needed=partial(int, tokens * self.case.k_heads * cache.placement.shape[-1]))

    def results(self, earlier: Mapping[str, Result]) -> Iterator[Result]:
        self._new = {name: earlier[name] for name in "kv" if self.append.appends}
        output = replace(earlier["q"].through(self), holder="q_out", shape=self._shape, label="the output")
        yield replace(output, least_piece=self._shape[2] * self._shape[3], repeatable=False, indirect=True)

    def step(self, piece: Piece, given: Bounded, evidence: Evidence) -> Bounded:
        if self._known_for != (evidence.contract, evidence.inputs):
            self._known, self._known_for = {}, (evidence.contract, evidence.inputs)
        if (known := self._known.get(str(piece))) and torch.equal(known[0], given.value):
            return known[1]
        rows = (self.row(piece, number, given, evidence) for number in range(given.value.shape[-4]))
        parts = zip(*(self.attended(row, evidence.contract) for row in rows), strict=True)
        found = Bounded(*(torch.stack(part, -4) for part in parts))
        self._known[str(piece)] = given.value, found
        return found

    def row(self, piece: Piece, number: int, given: Bounded, evidence: Evidence) -> Row:
        """The piece's batch row of that number, with the places that its queries see."""
        assert given.error is not None
        case, row = self.case, piece.index[0].start + number
        own = self.append.positions[row, piece.index[1]]
        count = self.append.starts[row] + (piece.index[1].stop if case.causal else case.seq)
        places = torch.arange(count, device=self.device)
        keys, values = (self.cached(name, row, count, evidence) for name in "kv")
        if case.cache_holds == "unrotated":
            keys = turned(self.rotation, keys, places, evidence.contract)
        assert keys.error is not None
        seen = places <= own[:, None]
        if not case.causal:
            seen = torch.ones_like(seen)
        q, q_error = (x.select(-4, number) for x in (given.value, given.error))
        return Row(q, q_error, keys.value, keys.error, values.value, seen, self.scale)

    def cached(self, name: str, row: int, count: int, evidence: Evidence) -> Bounded:
        """A row's first places, once the new tokens are appended."""
        case, append = self.case, self.append
        held = append.before[name][append.located(row, torch.arange(count, device=self.device))].double()
        start, stop = append.starts[row], min(append.starts[row] + case.seq, count)
        if name not in self._new or stop <= start:
            return Bounded(held, torch.zeros_like(held))
        piece = Piece(name, (slice(row, row + 1), slice(0, stop - start), slice(0, case.k_heads)))
        value, error = self._new[name].expected(piece, evidence)
        held = held.expand(*value.shape[:-4], *held.shape).contiguous()
        errors = torch.zeros_like(held)
        held[..., start:stop, :, :] = value.squeeze(-4)
        if error is not None:
            errors[..., start:stop, :, :] = stored(torch, value.abs(), error, case.dtype).squeeze(-4)
        return Bounded(held, errors)

    def attended(self, row: Row, contract: Contract) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and its error."""
        (tokens, heads), key_heads = row.q.shape[-3:-1], row.keys.shape[-2]
        keys, key_error, values = (x.transpose(-3, -2) for x in (row.keys, row.key_error, row.values))
        rule, parts = self._rule(contract), []
        step = max(4 * self.append.oracle.piece_elements // (heads * row.seen.shape[1]), 16)
        for own in (slice(first, first + step) for first in range(0, tokens, step)):
            q, q_error = (by_key_head(x[..., own, :, :] * row.scale, key_heads) for x in (row.q, row.q_error))
            scores = q @ keys.mT
            weights = softmax(torch, scores, row.seen[own].repeat_interleave(heads // key_heads, 0))
            output = weights @ values
            slip = rule.score_error(q, q_error, keys, key_error, scores)
            error = rule.output_error(torch, weights, scores, slip, values, output)
            parts.append([by_token(x, len(row.seen[own])) for x in (output, error)])
        output, error = (torch.cat(part, -3) for part in zip(*parts, strict=True))
        return output, error

    def _rule(self, contract: Contract) -> Softmax:
        narrow = FORMATS[contract.working_dtype or self.case.dtype]
        if self.case.context == "tf32" and self.case.dtype != "float64":
            narrow = narrow._replace(precision=min(narrow.precision, _TF32_PRECISION))
        return Softmax(narrow, FORMATS[arithmetic_dtype(self.case.dtype, "wide")])


STAGE = Attention
