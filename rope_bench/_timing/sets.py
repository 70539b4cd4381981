"""The buffers that timed launches work on: given data that never repeats, and judged afterwards."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.autograd.graph import increment_version

from rope_bench._checks.outcome import Outcome, collected
from rope_bench._checks.session import Session
from rope_bench._checks.subject import Subject
from rope_bench._devices.runtime import Launch, Layer
from rope_bench._operands.memory import Guarding, bits, without_overlap
from rope_bench._operands.operand import Piece
from rope_bench._results.records import Symptom
from rope_bench._stages.operation import Operation
from rope_bench._stages.stage import Draw, Evidence

_SPOT_SHARE = 1 / 8  # of a piece: what one sample has judged, over all sets
_MIRRORED_SHARE = 1 / 8  # of the sets: those renewed for one sample, where that means a transfer


class WrongWhileTimed(Exception):
    def __init__(self, words: str, raised: bool = False) -> None:
        super().__init__(f"while being timed, {words}")
        self.raised = raised


class BufferSets:
    """One for each of the `depth` layers of each model."""

    def __init__(self, subject: Subject, operation: Operation, models: int, depth: int) -> None:
        self._subject, self._operation, self._random = subject, operation, random.Random()
        self._contract = subject.contract_for(operation.case)
        self._draws = itertools.count(self._random.randrange(1, 2**19))
        count = models * depth
        self._sessions = [Session(subject, operation, Guarding()) for _ in range(count)]
        self._models = [self._sessions[first : first + depth] for first in range(0, count, depth)]
        transfers = subject.runtime is not subject.device and subject.runtime.kind == "gpu"
        self._renewed = math.ceil(count * _MIRRORED_SHARE) if transfers else count
        self._turns, self._latest = itertools.cycle(self._sessions), list[Session]()
        room = int(operation.room * _SPOT_SHARE) // self._renewed
        # A sum over all tokens is left to the last check.
        results = (result for result in operation.results.values() if result.repeatable or not result.maker)
        self._spots = [piece for result in results for piece in result.pieces(room)]
        self.replayed: bool | None = None  # whether the launches run from a graph, once that is known
        self._runs_once = False

    def prepared(self, fresh: bool) -> list[list[Layer]]:
        """Each model's layers. With `fresh`, they share tables, positions and slots, and have a producer."""
        self._runs_once = self._refuses_a_second_run()
        return [[self._layer(session, model[0], fresh) for session in model] for model in self._models]

    def _layer(self, session: Session, first: Session, fresh: bool) -> Layer:
        if fresh and session is not first:
            session.rig.memory.borrow(first.rig.memory)
        launch = self._recording(session)
        return Layer(launch, self._producer(_inputs(session)) if fresh else None)

    def _refuses_a_second_run(self) -> bool:
        """A backward pass may free what it saved. Each launch then needs a forward pass of its own."""
        if not (self._operation.case.backward and self._subject.binding):
            return False
        launch = self._sessions[0].prepare_anew()
        launch()
        try:
            launch()
        except Exception:
            self._sessions[0].prepare_anew()
            return True
        return False

    def inputs(self) -> Iterator[dict[str, torch.Tensor]]:
        return map(_inputs, self._sessions)

    def _producer(self, inputs: Mapping[str, torch.Tensor]) -> Launch:
        """It writes them again as they are."""
        tensors = [x for x in inputs.values() if x.numel()]
        words = [bits(without_overlap(x)) for x in tensors]

        def produce() -> None:
            for x in words:
                x.add_(0)
            self._subject.runtime.refresh(tensors)

        return produce

    def bare_launch(self) -> Launch:
        """For one call."""
        return self._sessions[0].prepare_anew() if self._runs_once else self._sessions[0].prepare()

    def words_for(self, error: BaseException) -> str:
        return self._sessions[0].symptom_of(error, len(self._sessions))[1]

    def _recording(self, session: Session) -> Launch:
        session.prepare()
        changing = session.changing()

        def record() -> None:
            if self.replayed is None:
                # A kernel that caches by its inputs' versions must do all of its work in the graph.
                increment_version(changing)
            results = session.prepare()()
            # A list of the kernel's own kind could put its work off until it is read.
            session.results = tuple(results) if isinstance(results, tuple | list) else results

        return record

    def refill(self) -> None:
        self._latest = list(itertools.islice(self._turns, self._renewed))
        for session in self._latest:
            session.refill(self._operation.redrawn(Draw(next(self._draws))))
            increment_version(session.changing())
        if not self.replayed:
            for session in self._sessions:
                session.results = None

    def run_forward_passes(self) -> None:
        for session in self._sessions if self._runs_once else ():
            session.prepare_anew()

    def spot_check(self) -> None:
        """One place, chosen now, in every set. The last, which may be unfinished, is read first."""
        piece, latest = self._random.choice(self._spots), self._latest[::-1]
        self._finish(latest)

        def inputs(piece: Piece) -> torch.Tensor:
            return _stacked([session.rig.operation.values(piece) for session in latest])

        def outputs(piece: Piece) -> torch.Tensor:
            parts = [self._outcome(session).outputs[piece.tensor][piece.index].clone() for session in latest]
            return _stacked(parts).to(self._operation.device)

        got = outputs(piece)
        evidence = Evidence(self._contract, inputs, lambda other: got if other == piece else outputs(other))
        wrong = self._operation.results[piece.tensor].compare(piece, evidence).ratio > 1
        if count := int(wrong.flatten(1).any(1).sum()):
            raise WrongWhileTimed(f"{count} of {len(latest)} calls gave a wrong {piece.tensor} for new data")

    def check_whole(self) -> None:
        self._finish([session := self._random.choice(self._latest)])
        outcome = self._outcome(session)
        if worst := outcome.what_is_wrong(session.rig.operation, self._contract):
            raise WrongWhileTimed(f"it gave a wrong result for new data: {worst}")
        if stray := outcome.side_effects(self._contract).get(Symptom.STRAY):
            raise WrongWhileTimed(f"it {stray}")

    def _finish(self, sessions: Sequence[Session]) -> None:
        if self._subject.runtime is not self._subject.device:
            self._subject.runtime.finish([x for session in sessions for x in session.rig.written()])

    def _outcome(self, session: Session) -> Outcome:
        for result in session.results if isinstance(session.results, tuple) else ():
            if isinstance(result, torch.Tensor) and type(result) is not torch.Tensor:
                words = "which could put its work off until after the clock has stopped"
                raise WrongWhileTimed(f"it returns a {type(result).__name__}, {words}")
        outcome = collected(session.rig, session.results)
        if outcome.symptom:
            raise WrongWhileTimed(f"it {outcome.words}")
        return outcome


def _inputs(session: Session) -> dict[str, torch.Tensor]:
    """Its q, k and v. Where a kernel has asked for copies to overwrite, those."""
    memory = session.rig.memory
    named = {memory.operands[key].name: x for key, x in memory.tensors.items()}
    return {name: named[name] for name in ("q", "k", "v") if name in named}


def _stacked(parts: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([bits(part) for part in parts]).view(parts[0].dtype)
