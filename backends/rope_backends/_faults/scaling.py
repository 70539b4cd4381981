"""Faults in a kernel that reads a config and scales its own frequencies."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rope_backends._faults._rotation import Call, Rotation, variant
from rope_reference import Rope

_Config = dict[str, Any]
Scaled = tuple[Any, float]
_SIZES = ("head_dim", "max_position_embeddings")


class ByConfig(Rotation):
    def __init__(self) -> None:
        self.kept: dict[object, Any] = {}

    def __call__(self, x: Tensor, positions: Tensor, config: _Config) -> Tensor:
        top = {key: config[key] for key in (*_SIZES, "rope_theta", "partial_rotary_factor") if key in config}
        flat = top | config["rope_parameters"]
        inv_freq, magnitude = self.scaled(flat, int(positions.max()) + 1 if positions.numel() else 1)
        angles = positions[..., None, None].float() * torch.tensor(inv_freq).to(x.device, torch.float32)
        return self.rotated(x, Call(angles.cos() * magnitude, angles.sin() * magnitude))

    def scaled(self, config: _Config, length: int) -> Scaled:
        sizes = {key: config[key] for key in _SIZES}
        block = {key: value for key, value in config.items() if key not in _SIZES}
        rope = Rope.from_transformers(sizes | {"rope_parameters": block}, seq_len=length)
        return rope.inv_freq, rope.magnitude


def _width(config: _Config) -> int:
    share = 1 if config["rope_type"] == "proportional" else config["partial_rotary_factor"]
    return int(config["head_dim"] * share)


backend = partial(variant, ByConfig)


class BaseHardCoded(ByConfig):
    def scaled(self, config: _Config, length: int) -> Scaled:
        return super().scaled(config | {"rope_theta": 10000.0}, length)


class LadderOverWholeHead(ByConfig):
    def scaled(self, config: _Config, length: int) -> Scaled:
        base = config["rope_theta"] ** (_width(config) / config["head_dim"])
        return super().scaled(config | {"rope_theta": base}, length)


class Llama3Unscaled(ByConfig):
    def scaled(self, config: _Config, length: int) -> Scaled:
        return super().scaled(config | ({"factor": 1.0} if config["rope_type"] == "llama3" else {}), length)


class DynamicBelowThreshold(ByConfig):
    def scaled(self, config: _Config, length: int) -> Scaled:
        stretched = max(length, 2 * config["max_position_embeddings"])
        return super().scaled(config, stretched if config["rope_type"] == "dynamic" else length)


class LongropeSwitchesEarly(ByConfig):
    def scaled(self, config: _Config, length: int) -> Scaled:
        return super().scaled(config, length + (config["rope_type"] == "longrope"))


class YarnAlwaysTruncated(ByConfig):
    def scaled(self, config: _Config, length: int) -> Scaled:
        return super().scaled(config | {"truncate": True}, length)


class YarnBetasIgnored(ByConfig):
    def scaled(self, config: _Config, length: int) -> Scaled:
        return super().scaled(config | {"beta_fast": 32, "beta_slow": 1}, length)


class MagnitudeTwice(ByConfig):
    def scaled(self, config: _Config, length: int) -> Scaled:
        inv_freq, magnitude = super().scaled(config, length)
        return inv_freq, magnitude**2


class AttentionFactorIgnored(ByConfig):
    def scaled(self, config: _Config, length: int) -> Scaled:
        return super().scaled(config | {"attention_factor": None}, length)


class LoneBetaIgnored(ByConfig):
    def scaled(self, config: _Config, length: int) -> Scaled:
        return super().scaled(config | ({} if "beta_slow" in config else {"beta_fast": 32}), length)


class StretchOutlivesCall(ByConfig):
    def scaled(self, config: _Config, length: int) -> Scaled:
        if config["rope_type"] == "dynamic":
            length = self.kept[repr(config)] = max(length, self.kept.get(repr(config), 0))
        return super().scaled(config, length)


class CacheIgnoresBase(ByConfig):
    def scaled(self, config: _Config, length: int) -> Scaled:
        key = repr(config | {"rope_theta": None}), length
        found: Scaled = self.kept.setdefault(key, super().scaled(config, length))
        return found
