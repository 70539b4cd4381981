"""Faults of modules that keep their own tables, and of one that reads a config and returns them."""

import sys
from typing import Any, ClassVar

import torch
from torch import Tensor

from rope_backends._faults._rotation import Call, Rotation
from rope_bench import Backend, as_backend


def _ladder(base: float, dim: int) -> Tensor:
    return torch.pow(base, -torch.arange(0, dim, 2, dtype=torch.float64) / dim).float()


class Growing(torch.nn.Module, Rotation):
    """Its table is as long as its calls have needed. A cast does not reach a plain attribute."""

    def __init__(self, dim: int, theta: float = 10000.0) -> None:
        super().__init__()
        self.keep(_ladder(theta, dim))
        self.angles = torch.empty(0, dim // 2)

    def keep(self, inv_freq: Tensor) -> None:
        self.inv_freq = inv_freq

    def forward(self, x: Tensor, start_pos: int = 0) -> Tensor:
        end = start_pos + x.shape[1]
        if end > len(self.angles):
            self.angles = self.grown(end)
        angles = self.rows(start_pos, end)[:, None].to(x.device)
        return self.rotated(x, Call(angles.cos(), angles.sin()))

    def grown(self, length: int) -> Tensor:
        return torch.arange(length)[:, None] * self.inv_freq.cpu().float()

    def rows(self, start: int, end: int) -> Tensor:
        return self.angles[start:end]


def backend(fault: str | None) -> Backend:
    return as_backend(getattr(sys.modules[__name__], fault.title().replace("-", "")) if fault else Growing)


class FrequenciesInABuffer(Growing):
    def keep(self, inv_freq: Tensor) -> None:
        self.register_buffer("inv_freq", inv_freq)


class GrowthStartsAgain(Growing):
    def grown(self, length: int) -> Tensor:
        return torch.cat([self.angles, super().grown(length - len(self.angles))])


class OffsetOfAStepIgnored(Growing):
    def rows(self, start: int, end: int) -> Tensor:
        return super().rows(0, 1) if end == start + 1 else super().rows(start, end)


class FrequenciesOfTheClass(Growing):
    latest: ClassVar[dict[int, Tensor]] = {}

    def keep(self, inv_freq: Tensor) -> None:
        self.latest[len(inv_freq)] = inv_freq

    def grown(self, length: int) -> Tensor:
        return torch.arange(length)[:, None] * self.latest[self.angles.shape[1]]


class TablesFromAConfig(torch.nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        block = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if block.get("rope_type", block.get("type", "default")) != "default":
            raise ValueError("it has no scaling")
        self.inv_freq = _ladder(self.base(config, block), config["head_dim"])

    def base(self, config: dict[str, Any], block: dict[str, Any]) -> float:
        return float(block.get("rope_theta") or config["rope_theta"])

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        angles = self.widened(position_ids[..., None] * self.inv_freq.to(x.device))
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    def widened(self, angles: Tensor) -> Tensor:
        return torch.cat([angles, angles], -1)


class BaseOnlyFromTheBlock(TablesFromAConfig):
    def base(self, config: dict[str, Any], block: dict[str, Any]) -> float:
        return float(block.get("rope_theta", 10000.0))


class TableForAdjacentPairs(TablesFromAConfig):
    def widened(self, angles: Tensor) -> Tensor:
        return angles.repeat_interleave(2, -1)


class WindowOnlySlidesOn(Growing):
    first = 0

    def rows(self, start: int, end: int) -> Tensor:
        self.first = max(self.first, start) if end == start + 1 else self.first
        return self.angles[torch.arange(start, end).clamp(min=self.first)]


class TablesKeptFromInference(Growing):
    def __init__(self, dim: int, theta: float = 10000.0) -> None:
        super().__init__(dim, theta)
        self.kept: dict[tuple[int, int], Call] = {}

    def forward(self, x: Tensor, start_pos: int = 0) -> Tensor:
        if (span := (start_pos, x.shape[1])) not in self.kept:
            angles = self.grown(sum(span))[start_pos:, None].to(x.device)
            self.kept[span] = Call(angles.cos(), angles.sin())
        return self.rotated(x, self.kept[span])


class FrequenciesInTheDefaultDtype(Growing):
    def keep(self, inv_freq: Tensor) -> None:
        self.inv_freq = torch.tensor(inv_freq.tolist())


class BaseTakenOutOfTheConfig(TablesFromAConfig):
    def base(self, config: dict[str, Any], block: dict[str, Any]) -> float:
        return float(block.pop("rope_theta", None) or config.get("rope_theta", 10000.0))
