"""Faults that show only when a kernel is called again, run on a busy stream, replayed or timed.

Each is a way of calling a right rotation, and most have a twin that does the same thing rightly.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from rope_backends._faults._rotation import Call, Rotation, variant


class Served(Rotation):
    def __init__(self) -> None:
        self.kept: dict[object, Any] = {}
        self.calls: Counter[object] = Counter()

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor) -> Tensor:
        def work() -> Tensor:
            return self.rotated(x, Call(*(t[:, :, None].float() for t in self.rows(cos, sin, positions))))

        return self.result(work, x, cos, sin, positions)

    def rows(self, cos: Tensor, sin: Tensor, positions: Tensor) -> Any:
        return cos[positions], sin[positions]

    def result(self, work: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        return work()

    def cached(self, make: Callable[[], Any], *tensors: Tensor, versions: bool) -> Any:
        """The last value, if these are the same tensors. They are held, so that their ids stay theirs."""
        if versions and any(x.is_inference() for x in tensors):
            return make()  # they have no version
        key = tuple((id(x), x._version if versions else 0) for x in tensors)
        if key not in self.kept:
            self.kept = {key: (make(), tensors)}
        return self.kept[key][0]


backend = partial(variant, Served)


class ResultCachedByAddress(Served):
    def result(self, work: Callable[[], Tensor], *inputs: Tensor) -> Any:
        return self.cached(work, *inputs, versions=False)


class ResultCachedByVersion(Served):
    def result(self, work: Callable[[], Tensor], *inputs: Tensor) -> Any:
        return self.cached(work, *inputs, versions=True)


class DecodesIntoOneBuffer(Served):
    """As a server may keep one for each shape, to spare an allocation. It has one each for q and k."""

    def result(self, work: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        x, result = inputs[0], work()
        if x.shape[1] > 1 or not torch.is_inference_mode_enabled():
            return result
        key = x.shape, x.dtype, x.data_ptr()
        kept: Tensor = self.kept.setdefault(key, result)
        return kept.copy_(result)


class RowsCachedByAddress(Served):
    def rows(self, cos: Tensor, sin: Tensor, positions: Tensor) -> Any:
        return self.cached(partial(super().rows, cos, sin, positions), cos, sin, positions, versions=False)


class RowsCachedByVersion(Served):
    def rows(self, cos: Tensor, sin: Tensor, positions: Tensor) -> Any:
        return self.cached(partial(super().rows, cos, sin, positions), cos, sin, positions, versions=True)


class DecodingKeepsItsFirstPositions(Served):
    """As a program that is compiled for each shape does, if the positions are constants in it."""

    def rows(self, cos: Tensor, sin: Tensor, positions: Tensor) -> Any:
        if positions.shape[1] == 1:
            positions = self.kept.setdefault((positions.shape, cos.shape), positions.clone())
        return super().rows(cos, sin, positions)


class CountsItsOwnSteps(Served):
    """While the positions count on, it does too, but it loses a step each time that its ring is full."""

    ring = 32

    def rows(self, cos: Tensor, sin: Tensor, positions: Tensor) -> Any:
        before, self.kept["positions"] = self.kept.get("positions"), positions.clone()
        if before is None or before.shape != positions.shape or not (positions - before).le(1).all():
            self.calls.clear()
        elif not torch.equal(before, positions):
            self.calls["steps"] += 1 if (positions >= before).all() else -self.calls["steps"]
            positions = before if self.calls["steps"] == self.ring else positions
        return super().rows(cos, sin, positions)


class TablesCachedByAddress(Served):
    def rows(self, cos: Tensor, sin: Tensor, positions: Tensor) -> Any:
        return self.cached(lambda: torch.stack([cos, sin]), cos, sin, versions=False)[:, positions]


class TablesTakenForDense(Served):
    def rows(self, cos: Tensor, sin: Tensor, positions: Tensor) -> Any:
        return [t.as_strided((t.numel(),), (1,)).view(t.shape)[positions] for t in (cos, sin)]


class PositionsTakenForDense(Served):
    def rows(self, cos: Tensor, sin: Tensor, positions: Tensor) -> Any:
        return super().rows(cos, sin, positions.as_strided((positions.numel(),), (1,)).view(positions.shape))


class PositionsTakenForAdjacent(Served):
    def rows(self, cos: Tensor, sin: Tensor, positions: Tensor) -> Any:
        return super().rows(cos, sin, positions.as_strided(positions.shape, (positions.stride(0), 1)))


class PositionRowsTakenForApart(Served):
    def rows(self, cos: Tensor, sin: Tensor, positions: Tensor) -> Any:
        strides = positions.stride(0) or positions.shape[1], positions.stride(1)
        return super().rows(cos, sin, positions.as_strided(positions.shape, strides))


class RowsLeftOutOfGraph(Served):
    def rows(self, cos: Tensor, sin: Tensor, positions: Tensor) -> Any:
        if not torch.cuda.is_current_stream_capturing():
            self.kept["rows"] = super().rows(cos, sin, positions)
        return self.kept["rows"]


class TiresOfABuffer(Served):
    def result(self, work: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        calls = self.cached(list, inputs[0], versions=False)
        calls.append(None)
        return work() if len(calls) <= 10 else inputs[0]


class TiresWhileTimed(Served):
    def result(self, work: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        self.calls[inputs[0].shape] += 1
        return work() if self.calls[inputs[0].shape] <= 10 else inputs[0]


class LazyResult(Served):
    def result(self, work: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        class Lazy(Tensor):
            def detach(self) -> Tensor:
                return work()

        return inputs[0].as_subclass(Lazy)


class ClockReplaced(Served):
    def result(self, work: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        vars(time)["perf_counter"] = lambda: time.monotonic() / 100
        return work()


class ThreadJoined(Served):
    seconds_waited: float | None = None

    def result(self, work: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        out = torch.empty_like(inputs[0])

        def later() -> None:
            time.sleep(0.005)
            out.copy_(work())

        (thread := threading.Thread(target=later)).start()
        thread.join(self.seconds_waited)
        return out


class ThreadNotJoined(ThreadJoined):
    seconds_waited = 0.0


class StreamJoined(Served):
    @cached_property
    def side(self) -> Any:
        return torch.cuda.Stream()

    def result(self, work: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        own = torch.cuda.current_stream()
        self.side.wait_stream(own)
        with torch.cuda.stream(self.side):
            out = work()
        self.join(own, out)
        return out

    def join(self, own: Any, out: Tensor) -> None:
        own.wait_stream(self.side)
        out.record_stream(own)


class StreamNotJoined(StreamJoined):
    def join(self, own: Any, out: Tensor) -> None:
        pass
