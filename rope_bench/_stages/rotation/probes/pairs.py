"""An observation taken pair by pair, and the angle by which each pair really turned."""

from collections.abc import Callable
from functools import cached_property

import torch

from rope_bench._stages.observation import Observation
from rope_bench._stages.rotation.probes.ladders import Angles, wrapped

ROUNDED = 2.0**-7  # the relative error of two roundings to bfloat16
_MOST_TOKENS = 512


class Pairs(Observation):
    def __init__(self, seen: Observation) -> None:
        vars(self).update(vars(seen))
        self.rotation = self.operation.rotation
        self.x = self.given_to(self.rotation).value
        # Whether an impulse goes through the whole operation as it goes through the rotation.
        self.is_linear = self.result.path == (self.rotation,)
        self.factors = self.rotation.factors(self.piece)
        self.u, self.v = (self.x[..., channels] for channels in self.rotation.reads)
        channel = torch.arange(self.case.head_dim, device=self.x.device) - self.case.rotary_start
        self.in_span = (channel >= 0) & (channel < self.case.rotary_dim)

    def written(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """The input with its pairs replaced."""
        result = self.x.clone()
        result[..., self.rotation.writes[0]], result[..., self.rotation.writes[1]] = first, second
        return result

    def explained_by(self, candidate: torch.Tensor) -> bool:
        """Also in the partners of the wrong elements, or one wrong sign would pass for two."""
        wrong_pairs = self.by_pair(self.gross, torch.logical_or)
        compared = self.gross.clone()
        compared[..., self.rotation.writes[0]] = compared[..., self.rotation.writes[1]] = wrong_pairs
        return self._is_near(seen := self.as_seen(candidate), self.gross) and self._is_near(seen, compared)

    @cached_property
    def margin(self) -> torch.Tensor:
        if self.rerun:
            return super().margin
        # A recording cannot be made again on even data, and one outlier would hide the rest of its head.
        margin, longer = self.allowed.clone(), self.by_pair(self.allowed, torch.maximum)
        margin[..., self.rotation.writes[0]] = margin[..., self.rotation.writes[1]] = longer
        return margin

    def by_pair(self, tensor: torch.Tensor, combine: Callable[..., torch.Tensor]) -> torch.Tensor:
        return combine(*(tensor[..., channels] for channels in self.rotation.writes))


class Turns:
    """Tensors of shape [tokens, pairs], the wrong tokens first.

    `miss` is how much too far a pair turned, `noise` how well that is known, and `position` what drives it.
    """

    def __init__(self, seen: Pairs) -> None:
        self.seen, case = seen, seen.case
        before, after = torch.complex(seen.u, seen.v), seen.by_pair(seen.got, torch.complex)
        # Against the right result, so that the rounding of a table drops out.
        due = before * torch.complex(seen.factors.cos, seen.factors.sin)
        miss, length = (after * due.conj()).angle(), due.abs()
        noise = 2 * seen.by_pair(seen.allowed, torch.hypot) / length
        head = slice(seen.worst[2], seen.worst[2] + 1)
        apart = wrapped(miss - miss[:, :, head]).abs() > noise + noise[:, :, head] + 0.02
        self.heads_agree = not apart.any()
        # The longest pair measures best, but heads that disagree cannot stand in for the worst one.
        best = length.argmax(2, keepdim=True)
        best = best if self.heads_agree else torch.full_like(best, head.start)
        position = seen.rotation.table_positions(seen.piece).expand_as(miss)
        miss, noise, position = (t.gather(2, best).flatten(0, 2).cpu() for t in (miss, noise, position))
        wrong = (miss.abs() > noise).any(1)
        self.token = wrong.long().argsort(descending=True, stable=True)[:_MOST_TOKENS]
        self.miss = miss[self.token] * (-1 if case.conjugate != case.backward else 1)
        self.noise, self.position = noise[self.token], position[self.token].double()
        if case.source != "angles":
            self.noise += 2 * torch.finfo(seen.rotation.table_dtype).eps
        self.omega = torch.from_numpy(seen.rotation.inv_freq.copy())
        self.off = self.miss.abs() > self.noise

    def fits(self, miss: torch.Tensor) -> torch.Tensor:
        """Per element: whether a predicted miss is the measured one."""
        left, size = wrapped(self.miss - miss).abs(), self.miss.abs()
        is_near: torch.Tensor = left <= 1.5 * self.noise + 0.03 * size
        # A miss that is barely above the noise would otherwise fit a guess that predicts none.
        return is_near.logical_and((left <= 0.75 * size) | ~self.off)

    @cached_property
    def angles(self) -> Angles:
        angle = self.miss + self.position * self.omega
        return Angles(*(t.numpy() for t in (angle, self.noise, self.position)))

    @property
    def places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's batch row, and its index in the sequence."""
        piece, seq = self.seen.piece, self.seen.x.shape[1]
        return self.token // seq + piece.index[0].start, self.token % seq + piece.index[1].start

    @property
    def numbers(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The same, as the user counts them."""
        (batch, seq), excerpt = self.places, self.seen.excerpt
        return (excerpt[0][batch], excerpt[1][seq]) if excerpt else (batch, seq)

    def name(self, row: int) -> str:
        batch, seq = (int(number[row]) for number in self.numbers)
        return f"token {seq} of batch row {batch}"
