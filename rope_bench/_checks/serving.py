"""A prepared launch, used as a server uses it: again and again, behind other work, and from a graph."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import torch

from rope_bench._cases.case import Case, element_count
from rope_bench._cases.resolve import vary
from rope_bench._checks.capacity import has_room_twice
from rope_bench._checks.outcome import Outcome, collected
from rope_bench._checks.session import Session, launch_once
from rope_bench._checks.subject import Subject
from rope_bench._devices.device import Uncaptured
from rope_bench._devices.runtime import run_all
from rope_bench._operands.memory import Guarding
from rope_bench._operands.operand import Piece
from rope_bench._results.records import Symptom
from rope_bench._stages.operation import Operation
from rope_bench._stages.stage import Contract, Draw
from rope_bench._wording import NEEDS_A_GPU

_STREAM_USES = ("graph replay", "stream order", "dependent launch")
_LONG_RUN = 24  # calls in a row, in a case that is about earlier calls
_GLANCE = 2**12  # elements of each result that show whether it belongs to the earlier positions
_LARGEST_HELD = 2**24  # elements
DECODING_STEPS, _INTERPRETED_STEPS = 36, 6
_LONGEST_PERIOD = 256  # of those that the kernel's constants suggest, such as a refresh every 64 steps
_SHORTEST_DELAY, _LONGEST_DELAY = 0.001, 0.03  # seconds


def never_served(subject: Subject) -> Iterator[tuple[str, str]]:
    """The uses that no case can try on this backend, each as (why, what)."""
    if subject.runtime.kind != "gpu":
        yield from ((NEEDS_A_GPU, use) for use in _STREAM_USES)
    elif subject.runtime is not subject.device:
        yield from (("it does not run on torch's streams", use) for use in _STREAM_USES)
    elif not subject.device.has_dependent_launch:
        yield "needs a newer GPU", _STREAM_USES[-1]


class WrongStep(NamedTuple):
    back: int  # how many steps before the case's own positions
    words: str


def wrong_while_decoding(subject: Subject, operation: Operation) -> WrongStep | None:
    """The first wrong step of a decoding loop, which ends just before the case's positions."""
    # The long loop costs many cases' time, so only one sequence's single tokens get it.
    periods = subject.scope.constants if operation.case.batch * operation.case.seq == 1 else ()
    steps = max([DECODING_STEPS, *(n + 2 for n in periods if n <= _LONGEST_PERIOD)])
    if subject.profile.interpreted:
        steps = _INTERPRETED_STEPS
    with Session(subject, _step_of(operation, steps), Guarding()) as session:
        for number, back in enumerate(range(steps, 0, -1), 1):
            session.refill(step := _step_of(operation, back))
            if subject.has_scalar_positions:
                session.launch = None  # it is prepared again, with the step's own
            if wrong := session.run().what_is_wrong(step, subject.contract_for(step.case)):
                where = f"at step {number} of a decoding loop, in which the positions advance"
                return WrongStep(back, f"is wrong {where}: {wrong}")
    return None


def step_is_wrong_alone(subject: Subject, case: Case, back: int) -> bool:
    step = _step_of(Operation(case, subject.device), back)
    subject.begin([case])
    return bool(launch_once(subject, step, Guarding()).what_is_wrong(step, subject.contract_for(case)))


def _step_of(operation: Operation, back: int) -> Operation:
    return operation.redrawn(Draw(data=back, slots=back, steps_back=back))


class Serving:
    """Each check starts from other contents and ends with the case's own, whose result is known."""

    def __init__(
        self, subject: Subject, operation: Operation, what_is_wrong: Callable[[Outcome], str]
    ) -> None:
        self._subject, self._operation, self._what_is_wrong = subject, operation, what_is_wrong
        case = self._case = operation.case
        self._other = operation.redrawn(subject.other_draw(case))
        # Weights and scales change between a graph's replays too, as when a server takes new ones.
        self._graphed = self._first = self._other
        if case.arguments == "rewritten-weights":
            self._graphed = self._first = operation.redrawn(self._other.draw._replace(weights=1))
        elif case.arguments == "rewritten-tables":
            self._first = operation.redrawn(self._other.draw._replace(tables=1))
        self.session = Session(subject, self._first, Guarding(fenced=True))
        self._delay = _LONGEST_DELAY
        self.uncaptured = self.reuses_its_result = False

    def called_again(self) -> tuple[Outcome, str]:
        """What it gives for new contents of the same buffers, and words for that."""
        session, case = self.session, self._case
        calls = 1 if case.calls == "once" or self._subject.profile.interpreted else _LONG_RUN
        outcome = session.run(lambda: run_all([session.call] * calls))
        if not outcome.symptom and calls == 1 and (worst := self._as_at_earlier_positions(outcome)):
            stale = Outcome(session.rig, Symptom.STALE, f"turns by the earlier ones, so {worst}")
            return stale, "called next with the same shapes and other positions"
        if not outcome.symptom:
            earlier = self._allocated_for(outcome)
            del outcome
            session.refill(self._operation)
            outcome = session.run(self._timed_call)
            self.reuses_its_result = not earlier.keys().isdisjoint(self._allocated_for(outcome))
        what = "run backward" if case.backward else "called"
        when = "a second time" if calls == 1 else f"again after {calls} calls"
        return outcome, f"{what} {when} on the same buffers, with new {_changed(self._first)}"

    def _allocated_for(self, outcome: Outcome) -> dict[int, torch.Tensor]:
        """A function's results that lie in no buffer of ours, by address. While held, they keep it."""
        if self._subject.binding is None or element_count(self._case) > _LARGEST_HELD:
            return {}  # a Backend may make its outputs once, in `prepare`
        storages = [x.untyped_storage() for x in outcome.rig.memory.tensors.values()]
        ours = [range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        found = {x.data_ptr(): x for x in outcome.outputs.values() if x.numel()}
        return {address: x for address, x in found.items() if not any(address in span for span in ours)}

    def _timed_call(self) -> None:
        """A producer must outlast the host's part of a call. Waiting for a shared device is no part of it."""
        start = perf_counter()
        self.session.call()
        if self._case.context != "busy-stream":
            self._delay = min(_LONGEST_DELAY, _SHORTEST_DELAY + 3 * (perf_counter() - start))

    def _as_at_earlier_positions(self, outcome: Outcome) -> str:
        """What is kept from the case's first call is stale in this one, and right again afterwards."""
        first, contract = self._first, self._subject.contract_for(self._case)
        if not first.draw.positions or not outcome.outputs:
            return ""
        for name in (name for name, result in first.results.items() if not result.maker):
            piece = next(first.pieces(name, _GLANCE), None)
            if piece is None or _holds(first, piece, contract, outcome):
                continue
            if _holds(first.redrawn(first.draw._replace(positions=0)), piece, contract, outcome):
                return outcome.what_is_wrong(first, contract)
        return ""

    def on_a_stream(self) -> dict[Symptom, str]:
        subject = self._subject
        if subject.runtime is not subject.device or subject.device.kind != "gpu":
            return {}
        # By declining the busy stream, a kernel says that it does not follow the order of torch's streams.
        if not subject.scope.supports(vary(self._case, context="busy-stream")):
            return {}
        if not self.session.rig.inputs["q"].numel() or not has_room_twice(self._operation):
            return {}
        return self._behind_a_producer() or self._from_a_graph()

    def _behind_a_producer(self) -> dict[Symptom, str]:
        final, early = self._late_inputs(releases_early=True)
        if final and (unreleased := self._late_inputs(releases_early=False)[0]):
            words = "is wrong when its inputs are still being made on the caller's stream"
            return {Symptom.OFF_STREAM: f"{words}: {unreleased}"}
        if final:
            words = "starts as a dependent launch, and reads before the kernel ahead of it has finished"
            return {Symptom.NO_WAIT: f"{words}: {final}"}
        words = "has not finished when the caller's stream goes on, so it leaves work on another stream"
        return {Symptom.UNJOINED: f"{words}: {early}"} if early else {}

    def _late_inputs(self, releases_early: bool) -> tuple[str, str]:
        """What is wrong once the device is idle, and what was for the next work on the caller's stream."""
        session, seen = self.session, list[Outcome]()
        session.refill(self._operation)
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in session.changing()}
        targets = [session.rig.inputs["q"].new_empty(0, dtype=torch.uint8).set_(s) for s in storages.values()]
        sources = [target.clone() for target in targets]
        session.refill(self._other)

        def call() -> None:
            self._subject.device.deliver(targets, sources, self._delay, releases_early)
            # Any work of the harness's would come between the producer and the kernel.
            with session.guards.paused():
                session.call()
            session.rig.operation = self._operation  # its results are to be found at the slots that arrive
            first = collected(session.rig, session.results)
            seen.append(replace(first, outputs={name: x.clone() for name, x in first.outputs.items()}))

        final = self._what_is_wrong(session.run(call))
        session.refill(self._operation)  # the producer wrote to the buffers without the rig knowing
        return final, "" if final else self._what_is_wrong(seen[0])

    def _from_a_graph(self) -> dict[Symptom, str]:
        session, graphs = self.session, list[object]()
        session.refill(self._graphed)
        session.run()  # anything that the kernel caches now belongs to the other contents

        def replay() -> None:
            graphs.append(graph := self._subject.device.captured([session.call_anew], brief=True))
            if not isinstance(graph, Uncaptured):
                session.refill(self._operation)
                graph()

        with session.guards.paused():
            outcome = session.run(replay)
        if Uncaptured.UNJOINED in graphs:
            return {Symptom.UNJOINED: "leaves work on another stream, which the caller's never waits for"}
        self.uncaptured = Uncaptured.REFUSED in graphs
        wrong = "" if self.uncaptured else self._what_is_wrong(outcome)
        words = f"is wrong when replayed from a graph with new {_changed(self._graphed)}"
        return {Symptom.REPLAY: f"{words}: {wrong}"} if wrong else {}


def _holds(operation: Operation, piece: Piece, contract: Contract, outcome: Outcome) -> bool:
    evidence = operation.evidence(contract, outcome.outputs)
    return bool(operation.results[piece.tensor].compare(piece, evidence).ratio.max() <= 1)


def _changed(operation: Operation) -> str:
    """Words for the contents in which it differs from its case's own."""
    words = {"data": "inputs", "weights": "weights or scales"}
    used = {operand.follows for operand in operation.operands.values()}
    changed = [
        words.get(part, part) for part in Draw._fields if part in used and getattr(operation.draw, part)
    ]
    return "gradients" if operation.case.backward else " and ".join(changed)
