"""Finding the cause of one failure, in the worker that holds the kernel."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from msgspec import structs

from rope_bench._cases.case import Case, case_text, element_count
from rope_bench._cases.resolve import vary
from rope_bench._cases.scaling import table_entries
from rope_bench._checks.serving import DECODING_STEPS
from rope_bench._checks.session import launch_once
from rope_bench._checks.subject import USUAL_THREADS, Subject
from rope_bench._checks.trial import Trial, run_trial
from rope_bench._devices.blame import EXHAUSTED
from rope_bench._diagnosis import simplify
from rope_bench._diagnosis.assumptions import (
    EARLIER_CALLS,
    explain_history,
    explain_layout,
    with_its_occasion,
)
from rope_bench._diagnosis.in_worker.refusals import explain_refusal
from rope_bench._errors import Unsupported
from rope_bench._operands.memory import Guarding
from rope_bench._results.records import EXCEPTIONS, MISUSES, Cause, Symptom
from rope_bench._stages.explanation import TRACE, Explanation, PassesWith
from rope_bench._stages.observation import Observation
from rope_bench._stages.operation import Operation, Outputs
from rope_bench._stages.probing import explain_values, remedies_for

_REMEMBERED = 4096
_LARGEST_EXPLAINED = 2**18
_LARGEST_TOLD = 2**16  # of the cases that get a sentence of their own, as a run may have hundreds of failures
_SEARCHED_ELEMENTS = 2**32  # over all the trials of one reduction, as a vast case takes seconds to check
_GRAD_MODES = {"no-grad": "torch.no_grad", "inference": "torch.inference_mode", "autograd": "autograd"}
_FROZEN = {
    "frozen-weights": "the weights, or q and k, are frozen",
    "one-gradient": "only one input requires grad, and only its result is used",
}
_FLAKY = "it gives different results when the same call is repeated"


class Investigator:
    def __init__(self, subject: Subject, keeps_frequencies: bool = False) -> None:
        """With `keeps_frequencies`, as for a model, no simpler case has another base, scaling or span."""
        self._subject, self._scope, self._keeps_frequencies = subject, subject.scope, keeps_frequencies
        self._is_module = subject.binding is not None and subject.binding.is_module
        self._trials: dict[Case, Trial | None] = {}
        self.explain = lru_cache(_REMEMBERED)(self._explain)

    def remember(self, case: Case, trial: Trial) -> None:
        """Spares a failing case its second run."""
        self._trials[case] = trial

    def trial(self, case: Case | None) -> Trial | None:
        """None for a case that cannot run."""
        if case is None or not self._scope.supports(case):
            return None
        if case not in self._trials:
            try:
                self._trials[case] = run_trial(self._subject, case)
            except (Unsupported, *EXHAUSTED):
                self._trials[case] = None
        return self._trials[case]

    def reduce(self, case: Case) -> Case:
        """The plainest case with the same fault."""
        if (trial := self.trial(case)) and trial.tuning:
            case = structs.replace(case, tuning=trial.tuning)
        elif trial and Symptom.STALE in trial.symptoms and case.calls == "decoding" and self._is_module:
            # A step that is wrong as a first call too has nothing to do with the loop.
            ends = range(case.max_position - 1, max(case.max_position - DECODING_STEPS * case.seq, 0), -1)
            steps = (vary(case, calls="once", max_position=end) for end in ends)
            case = next(
                (step for step in steps if step and (alone := self.trial(step)) and alone.symptoms), case
            )

        def keeps(candidate: Case) -> bool:
            return simplify.same_frequencies(case, candidate) and self._scope.supports(candidate)

        if self._keeps_frequencies:
            return self._clearest(self._reduced(case, keeps))
        plain = self._reduced(case, self._scope.supports)
        makes_them = case.source == "angles" and self._subject.contract_for(case).frequencies != "given"
        if makes_them and self._cause(plain) == "frequency" and not simplify.same_frequencies(case, plain):
            # A kernel that was made for one base fails on any other, and for another reason.
            kept = self._reduced(case, keeps)
            plain = kept if self._cause(kept) == "angle-precision" else plain
        return self._clearest(plain)

    def _cause(self, case: Case | None) -> Cause | None:
        found = self.explain(case) if case else None
        return found.cause if found else None

    def _clearest(self, case: Case) -> Case:
        """Near position 0, angles with too few bits look like results with too few."""
        if case.source != "angles" or self._cause(case) != "arithmetic-precision":
            return case
        for far in simplify.farther(case):
            trial = self.trial(far) if element_count(far) <= _LARGEST_EXPLAINED else None
            if trial and not trial.meets and self._cause(far) == "angle-precision":
                return far
        return case

    def _reduced(self, case: Case, supported: simplify.Test) -> Case:
        original = self.trial(case)
        manner = _manner(original) if original else None
        if not manner:
            return case
        # A kernel with a gross fault may round too much as well; neither must be taken for the other.
        rounds = bool(original and original.meets)
        only_rounds = rounds and self._passes_with(case, dtype="float32")
        # With under three pairs, a wrong position cannot be told from a wrong frequency.
        narrow = case.rotary_dim < 6 and element_count(case) > 2**14
        wider = simplify.widened(case) if narrow else None
        largest, left = max(element_count(case), element_count(wider or case), 2**16), _SEARCHED_ELEMENTS

        def fails(candidate: Case) -> bool:
            nonlocal left
            if element_count(candidate) > min(largest, left):
                return False
            left -= element_count(candidate)
            trial = self.trial(candidate)
            return bool(trial and _manner(trial) == manner and (rounds if trial.meets else not only_rounds))

        plainer = simplify.without_optional_stages(case, (self._scope.omitted, *self._scope.variants))
        case = next((other for other in plainer if supported(other) and fails(other)), case)
        if narrow and fails(plain := simplify.plainest(case, supported)):
            return plain
        start = wider if wider and supported(wider) and fails(wider) else case
        return simplify.reduced(start, supported, fails)

    def about(self, case: Case) -> Explanation | None:
        """The cause and the key as the plainest case shows them. The sentence is about this case alone."""
        found, trial = self.explain(plain := self.reduce(case)), self.trial(case)
        if not found or not trial:
            return None
        told = plain == case or element_count(case) + table_entries(case) <= _LARGEST_TOLD
        own = self.explain(case) if told else None
        if not own or own.cause != found.cause:
            return replace(found, sentence="; ".join(trial.symptoms.values()))
        rest = "; ".join(words for symptom, words in trial.symptoms.items() if symptom != own.quotes)
        return replace(found, sentence=f"{own.sentence} ({rest})" if rest else own.sentence)

    def _passes_with(self, case: Case, **changes: Any) -> bool:
        trial = self.trial(other := vary(case, **changes))
        passes = trial is not None and not trial.symptoms
        if trial and other != case:
            TRACE.debug("  passes with %s? %s", changes, "yes" if passes else "no")
        return passes

    def _runs_with(self, case: Case, **changes: Any) -> bool:
        trial = self.trial(vary(case, **changes))
        return trial is not None and trial.errors is not None

    def _explain(self, case: Case) -> Explanation | None:
        """None if the case does not fail."""
        if not (trial := self.trial(case)) or not trial.symptoms:
            return None
        if trial.tuning:
            return self.explain(structs.replace(case, tuning=trial.tuning))
        TRACE.debug("%s: %s", case_text(case), "; ".join(trial.symptoms.values()))
        found = self._found(case, trial)
        if not trial.meets:
            found = with_its_occasion(found, case, partial(self._passes_with, case))
        if setting := self._setting(case, trial):
            found = found.qualified("setting", before=setting)
        if found.key == "flaky" and trial.configs and case.inplace:
            advice = (
                "; for each new key an autotuner runs it several times, so in place it needs restore_value"
            )
            found = found.qualified("autotuned", after=advice)
        wrong = trial.errors.wrong_results if trial.errors else ()
        if len(wrong) == 1 and self._are_treated_alike(case):
            found = found.qualified(f"only-{wrong[0]}", after=f"; only {wrong[0]} is wrong")
        TRACE.debug("  so the cause is %s: %s", found.cause, found.sentence)
        return found

    def _are_treated_alike(self, case: Case) -> bool:
        """Whether it is news that only one of q and k is wrong."""
        results = Operation(case, self._subject.device).results
        both = case.heads and case.k_heads and self._subject.profile.takes_k
        return bool(both and results["q"].path == results["k"].path and results["k"].returned)

    def _setting(self, case: Case, trial: Trial) -> str:
        """Words for how it must be run to fail."""
        if case.context in _FROZEN and self._passes_with(case, context="plain"):
            return f"when {_FROZEN[case.context]}, "
        if case.tuning in trial.configs:
            return f"under its autotune config {trial.configs[case.tuning]}, "
        on_cpu = self._subject.device.kind == "cpu"
        if not (on_cpu and trial.errors) or set(trial.symptoms) & {*MISUSES, Symptom.FLAKY}:
            return ""
        # A fault of the first call alone passes on any count of threads.
        by_threads = self._passes_with(case, threads=1) and not self._passes_with(
            case, threads=case.threads or USUAL_THREADS
        )
        return "on several threads, " if by_threads else ""

    def _found(self, case: Case, trial: Trial) -> Explanation:
        symptoms, passes_with = trial.symptoms, partial(self._passes_with, case)

        def quoting(cause: Cause, *kinds: Symptom, before: str = "it ") -> Explanation | None:
            shown = (kind for kind in kinds if kind in symptoms)
            return next((Explanation(cause, kind, before + symptoms[kind], kind) for kind in shown), None)

        if found := quoting("cache", Symptom.LIVE_KEYS) or quoting("state", *MISUSES):
            return found
        if case.calls == "overtaken" and passes_with(calls="once"):
            sentence = "its backward pass is wrong if another forward pass comes before it"
            return Explanation("state", "overtaken", sentence)
        if found := quoting("state", Symptom.OVERWRITTEN, before=""):
            return found
        if Symptom.FLAKY in symptoms:
            return _flaky(case, passes_with)
        # Unlike a function, a module starts each case with no memory of the others.
        if self._is_module and case.calls in EARLIER_CALLS and not trial.meets and passes_with(calls="once"):
            return explain_history(case, symptoms)
        if case.position_dtype != "int64" and passes_with(position_dtype="int64"):
            sentence = f"it is right with int64 positions, but not with {case.position_dtype}"
            return Explanation("position", "position-dtype", sentence)
        seen = self._observed(case, trial, passes_with)
        if found := self._by_a_remedy(case, trial, seen) or quoting("cache", Symptom.STRAY):
            return found
        guards_only = set(symptoms) <= {Symptom.GUARD, Symptom.MODIFIED} or Symptom.WRAPPED_OFFSET in symptoms
        if not guards_only and not trial.meets and passes_with(layout="contiguous"):
            untouched = bool(seen and not seen.result.maker and torch.equal(seen.got, seen.x))
            return explain_layout(case, symptoms, untouched, passes_with)
        return (
            quoting("out-of-bounds", Symptom.GUARD, Symptom.WRAPPED_OFFSET)
            or quoting("input-modified", Symptom.MODIFIED)
            or quoting("unwritten", Symptom.NOT_IN_PLACE, before="in place, it ")
            or (_wrong_values(seen) if seen else None)
            or explain_refusal(case, trial, passes_with, partial(self._runs_with, case))
        )

    def _by_a_remedy(self, case: Case, trial: Trial, seen: Observation | None) -> Explanation | None:
        """Blame a stage if changing one of its axes makes the case pass."""
        if trial.meets:
            return None
        symptom = Symptom.STRAY if Symptom.STRAY in trial.symptoms else list(trial.symptoms)[-1]
        text, quoted = trial.symptoms[symptom], None if symptom == Symptom.VALUES else symptom
        does = f"raises {text}" if symptom in EXCEPTIONS else text if quoted else "is wrong"
        for remedy in remedies_for(Operation(case, self._subject.device), seen):
            if self._passes_with(case, **remedy.changes):
                sentence = f"{remedy.words}, it {does}"
                return Explanation(remedy.cause, f"{symptom}+{remedy.key}", sentence, quoted)
        return None

    def _observed(self, case: Case, trial: Trial, passes_with: PassesWith) -> Observation | None:
        if not (errors := trial.errors) or not errors.clearest:
            return None
        subject, operation = self._subject, Operation(case, self._subject.device)

        def rerun(*arguments: Any) -> Outputs:
            subject.begin([case])
            outcome = launch_once(subject, operation, *arguments)
            return outcome.outputs | outcome.returned

        # A kernel that gave wrong values a moment ago may give none now.
        outputs = rerun(Guarding()) or {
            name: torch.tensor(torch.nan).to(operation.operands[result.holder].dtype).expand(result.shape)
            for name, result in operation.results.items()
        }
        evidence = operation.evidence(subject.contract_for(case), outputs)
        return Observation(
            operation, evidence, errors.clearest, errors.wrong_results, trial.meets, passes_with, rerun
        )


def _manner(trial: Trial) -> str | None:
    """A simpler case must fail in the same way: an exception or an overrun is not wrong values."""
    if not (symptom := next(iter(trial.symptoms), None)):
        return None
    if symptom in (Symptom.STRAY, Symptom.GUARD):
        return "outside"
    return "raised" if symptom in EXCEPTIONS else "again" if symptom in MISUSES else "wrong"


def _wrong_values(seen: Observation) -> Explanation:
    case, passes_with = seen.case, seen.passes_with
    if case.calls != "once" and not seen.wrong.any():
        return Explanation("state", "earlier-calls", "its result depends on the calls that came before")
    if not seen.wrong.any() or not torch.allclose(
        seen.run().double(), seen.output.double(), 0, 0, equal_nan=True
    ):
        return _flaky(case, passes_with)
    found = explain_values(seen)
    if not passes_with(context="plain"):
        return found
    if case.context in _FROZEN:
        return found
    found = found.qualified(case.context, before=f"under {_GRAD_MODES.get(case.context, case.context)}, ")
    if case.context in _GRAD_MODES:
        return found
    return replace(found, cause="angle-precision" if case.source == "angles" else "arithmetic-precision")


def _flaky(case: Case, passes_with: PassesWith) -> Explanation:
    # One run says little about a fault that comes and goes.
    lengths = range(case.seq + 1, case.seq + 5)
    recurs = case.inplace and sum(not passes_with(seq=seq) for seq in lengths) > 1
    if recurs and all(passes_with(seq=seq, inplace=False) for seq in lengths):
        return Explanation(
            "aliasing", "flaky", f"in place, {_FLAKY}, and out of place it does not", Symptom.FLAKY
        )
    return Explanation("state", "flaky", _FLAKY, Symptom.FLAKY)
