"""An observation, taken pair by pair."""

from collections.abc import Callable

import torch

from rope_bench._stages.observation import Observation


class Pairs(Observation):
    def __init__(self, seen: Observation) -> None:
        vars(self).update(vars(seen))
        self.rotation = self.operation.rotation
        self.x = self.given_to(self.rotation).value
        # Whether an impulse goes through the whole operation as it goes through the rotation.
        self.is_linear = (self.case.norm, self.case.fp8) == ("none", "none")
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
        spoiled = self.by_pair(self.gross, torch.logical_or)
        compared = self.gross.clone()
        compared[..., self.rotation.writes[0]] = compared[..., self.rotation.writes[1]] = spoiled
        return super().explained_by(candidate) and self._is_near(candidate, compared)

    def by_pair(self, tensor: torch.Tensor, combine: Callable[..., torch.Tensor]) -> torch.Tensor:
        return combine(*(tensor[..., channels] for channels in self.rotation.writes))
