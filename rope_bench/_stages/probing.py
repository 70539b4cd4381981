"""Each stage's probes, asked in turn about a wrong result."""

import importlib
from collections.abc import Iterator

from rope_bench._stages.explanation import Explanation
from rope_bench._stages.observation import Observation, Probes, Remedy
from rope_bench._stages.operation import Operation
from rope_bench._stages.specs import PRECISION, SPECS
from rope_bench._stages.stage import Stage


def _probes_of(stage: Stage) -> Probes:
    found: Probes = importlib.import_module(f"{__package__}.{stage.name}.probes").PROBES
    return found


def explain_values(seen: Observation) -> Explanation:
    """From the result backwards, but the rotation last, as it reads any wrong pair as a wrong turn."""
    if seen.result.maker and seen.meets:
        return _less_exact(seen, seen.result.maker)
    rotation = seen.operation.rotation
    stages = [*(stage for stage in reversed(seen.operation.stages) if stage is not rotation), rotation]
    for stage in [seen.result.maker] if seen.result.maker else stages:
        if found := _probes_of(stage).explain(stage, seen):
            return found
    return seen.located(
        "unknown", "unknown", "it is wrong in {where}, in no pattern that the probes recognise"
    )


def _less_exact(seen: Observation, maker: Stage) -> Explanation:
    """A result that a stage works out by itself, such as a sum, meets only a looser contract."""
    result, results = seen.result, seen.operation.results
    name = result.label or result.name
    if all(results[wrong].maker for wrong in seen.wrong_results):
        [cause, *_] = next(spec.causes for spec in SPECS if spec.name == maker.name)
        sentence = f"{name} is a little off, as if it were worked out in {seen.case.dtype}"
        return Explanation(cause, "narrow", sentence)
    looser = {term: getattr(seen.meets, term) for term in PRECISION}
    looser = {term: met for term, met in looser.items() if met != getattr(seen.contract, term)}
    terms = " and ".join(f'{term}="{met}"' for term, met in looser.items())
    cause = "angle-precision" if "angles" in looser else "arithmetic-precision"
    return Explanation(cause, "looser", f"{name} is less exact than declared; here it meets {terms}")


def remedies_for(operation: Operation, seen: Observation | None) -> Iterator[Remedy]:
    for stage in operation.stages:
        yield from _probes_of(stage).remedies(stage, seen)
