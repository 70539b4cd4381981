"""The buffers that timed launches work on: given data that never repeats, and judged afterwards."""

import itertools
import math
import random
from collections.abc import Sequence

import torch
from torch.autograd.graph import increment_version

from rope_bench._checks.outcome import collected
from rope_bench._checks.session import Session
from rope_bench._checks.subject import Subject
from rope_bench._devices.runtime import Launch
from rope_bench._operands.memory import Guarding, bits
from rope_bench._operands.operand import Role
from rope_bench._stages.judge import Judge
from rope_bench._stages.operation import Operation
from rope_bench._stages.stage import Draw

_SPOT_SHARE = 1 / 8  # of a piece: what one sample has judged, over all sets
_MIRRORED_SHARE = 1 / 8  # of the sets: those renewed for one sample, where that means a transfer


class WrongWhileTimed(Exception):
    def __init__(self, words: str, raised: bool = False) -> None:
        super().__init__(f"while being timed, {words}")
        self.raised = raised


class BufferSets:
    def __init__(self, subject: Subject, operation: Operation, count: int) -> None:
        self._subject, self._operation, self._random = subject, operation, random.Random()
        self._draws = itertools.count(self._random.randrange(1, 2**19))
        self._sessions = [Session(subject, operation, Guarding()) for _ in range(count)]
        transfers = subject.runtime is not subject.device and subject.runtime.kind == "gpu"
        self._renewed = math.ceil(count * _MIRRORED_SHARE) if transfers else count
        self._turns, self._fresh = itertools.cycle(self._sessions), list[Session]()
        room = int(operation.room * _SPOT_SHARE) // self._renewed
        self._spots = [piece for name in operation.results for piece in operation.pieces(name, room)]
        self.replayed: bool | None = None  # whether the launches run from a graph, once that is known

    def prepared(self) -> list[Launch]:
        return [self._recording(session) for session in self._sessions]

    @property
    def overwritten(self) -> bool:
        """Whether a launch may change its own inputs."""
        return any(operand.role is Role.BOTH for operand in self._sessions[0].job._memory.operands.values())

    def bare_launch(self) -> Launch:
        return self._sessions[0].prepare()

    def fault(self, error: BaseException) -> str:
        return self._sessions[0].fault(error, len(self._sessions))[1]

    def _recording(self, session: Session) -> Launch:
        launch, changing = session.prepare(), session.changing()

        def record() -> None:
            if self.replayed is None:
                # A kernel that caches by its inputs' versions must do all of its work in the graph.
                increment_version(changing)
            results = launch()
            # A list of the kernel's own kind could put its work off until it is read.
            session.results = tuple(results) if isinstance(results, tuple | list) else results

        return record

    def refill(self, same: bool = False) -> None:
        """With `same`, the data of the last time again."""
        self._fresh = self._fresh if same else list(itertools.islice(self._turns, self._renewed))
        for session in self._fresh:
            draw = session.job._operation.draw if same else Draw(next(self._draws))
            session.refill(self._operation.redrawn(draw))
            increment_version(session.changing())
        for session in () if self.replayed else self._sessions:
            session.results = None

    def spot_check(self) -> None:
        """One place, chosen now, in every set. The last, which may be unfinished, is read first."""
        piece, fresh = self._random.choice(self._spots), self._fresh[::-1]
        self._finish(fresh)
        parts = [self._outputs(session)[piece.tensor][piece.index].clone() for session in fresh]
        got = torch.stack([bits(part) for part in parts]).view(parts[0].dtype)
        x = torch.stack([session.job._operation.values(piece) for session in fresh])
        wrong = Judge(self._operation, self._subject.contract).compare(piece, x, got).ratio > 1
        if count := int(wrong.flatten(1).any(1).sum()):
            raise WrongWhileTimed(f"{count} of {len(fresh)} calls gave a wrong {piece.tensor} for new data")

    def check_whole(self) -> None:
        self._finish([session := self._random.choice(self._fresh)])
        judge = Judge(session.job._operation, self._subject.contract)
        if worst := judge.errors(self._outputs(session)).worst:
            raise WrongWhileTimed(f"it gave a wrong result for new data: {worst}")
        if stray := session.job._spoiled():
            raise WrongWhileTimed(f"it {stray}")

    def checksums(self) -> list[list[int]]:
        return [self._operation.checksums(self._outputs(session)) for session in self._fresh]

    def _finish(self, sessions: Sequence[Session]) -> None:
        if self._subject.runtime is not self._subject.device:
            self._subject.runtime.finish([x for session in sessions for x in session.job._written()])

    def _outputs(self, session: Session) -> dict[str, torch.Tensor]:
        for result in session.results if isinstance(session.results, tuple) else ():
            if isinstance(result, torch.Tensor) and type(result) is not torch.Tensor:
                words = "which could put its work off until after the clock has stopped"
                raise WrongWhileTimed(f"it returns a {type(result).__name__}, {words}")
        outcome = collected(session.job, session.results)
        if outcome.fault:
            raise WrongWhileTimed(f"it {outcome.fault[1]}")
        return outcome.outputs
