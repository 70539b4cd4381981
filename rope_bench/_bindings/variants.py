"""The ways in which a function can be called: with its optional parameters, and without them."""

import difflib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from rope_bench._bindings.declaration import Declaration
from rope_bench._bindings.parameters import PARAMETERS
from rope_bench._bindings.signature import Signature
from rope_bench._errors import UsageError

_Names: TypeAlias = frozenset[str]

_OURS = {theirs: ours for ours, row in PARAMETERS.items() for theirs in row.elsewhere.split()}
_OURS |= dict.fromkeys(("is_neox", "is_neox_style", "neox"), "not interleaved")
_RIVALS = [{name, rival} for name, row in PARAMETERS.items() for rival in row.rivals.split() if rival != name]


class Variants(NamedTuple):
    signatures: dict[str, Signature]  # by what they omit; first the fullest of those with the fewest stages
    untested: list[str]  # the parameters that never get a value


def variants_of(function: Callable[..., Any], declared: Declaration) -> Variants:
    name = getattr(function, "__name__", type(function).__name__)
    # A torch module is called through a wrapper that names nothing.
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    wanted = [p for p in named if p.default is p.empty or p.name in PARAMETERS]
    if any(p.name not in PARAMETERS for p in wanted):
        raise _misnamed(name, wanted, in_python=not hasattr(function, "_rope_bench_bind"))
    if positional := [p.name for p in wanted if p.kind is p.POSITIONAL_ONLY]:
        raise UsageError(f"{name}: {positional[0]} is passed by keyword, so remove the '/'")
    signatures = _signatures(name, wanted, declared)
    signatures.sort(key=lambda signature: (len(signature.stages), -len(signature.names)))
    if declared.backward and not any(signature.is_differentiable for signature in signatures):
        raise UsageError(
            f"{name}: backward=True cannot be checked, as {signatures[0].without_gradient} has no gradient"
        )
    given = {parameter for signature in signatures for parameter in signature.names}
    return Variants(
        {"+".join(sorted(given - signature.names)): signature for signature in signatures},
        [p.name for p in named if p.name not in given],
    )


def _signatures(name: str, parameters: Sequence[inspect.Parameter], declared: Declaration) -> list[Signature]:
    required = frozenset(p.name for p in parameters if p.default is p.empty)
    defaults = {p.name: p.default for p in parameters if p.name not in required}
    groups = list(dict.fromkeys(_group(parameter, frozenset(defaults)) for parameter in defaults))
    optional = [group for group in groups if any(defaults[parameter] is None for parameter in group)]
    valued = [group for group in groups if group not in optional]
    found: dict[_Names, Signature] = {}
    errors = []
    for chosen in _choices(optional):
        # A parameter with another default is left out only where it does not fit.
        for names in (required.union(*chosen, *kept) for kept in _fewer(valued)):
            if any(rivals <= names and not rivals <= required for rivals in _RIVALS):
                continue
            try:
                found[names] = found.get(names) or Signature(name, names, declared)
                break
            except UsageError as error:
                errors.append(error)
    if not found:
        raise errors[0]
    return list(found.values())


def _group(name: str, among: _Names) -> _Names:
    word = PARAMETERS[name].together
    return frozenset(
        other for other in among if other == name or (word and PARAMETERS[other].together == word)
    )


def _choices(groups: Sequence[_Names]) -> Iterator[Sequence[_Names]]:
    """All, none, each alone, and all but each."""
    yield from (groups, [])
    for group in groups:
        yield [group]
        yield [other for other in groups if other != group]


def _fewer(groups: Sequence[_Names]) -> Iterator[Sequence[_Names]]:
    """All, then all but one or two, then none."""
    for missing in range(min(2, len(groups)) + 1):
        yield from itertools.combinations(groups, len(groups) - missing)
    yield []


def _misnamed(function: str, parameters: Sequence[inspect.Parameter], in_python: bool) -> UsageError:
    """`parameters` are those that need a value, and some of their names are unknown."""
    meant = {parameter.name: _meant(parameter.name) for parameter in parameters}
    problems = [
        f"unknown parameter {name!r}; did you mean {ours!r}?"
        if ours
        else f"unknown parameter {name!r}; ours are {', '.join(PARAMETERS)}"
        for name, ours in meant.items()
        if name not in PARAMETERS
    ]
    names = dict.fromkeys(ours.removeprefix("not ") for ours in meant.values() if ours)
    arguments = (
        ("" if p.kind is p.POSITIONAL_ONLY else f"{p.name}=") + (meant[p.name] or "...") for p in parameters
    )
    lines = [f"{function}: {problem}" for problem in problems]
    if not in_python:
        return UsageError("\n".join(lines))
    lines[-1] += " (any other parameter needs a default)"
    advice = [
        "Test this wrapper, with options such as order or inplace:",
        "",
        "@rope_bench.kernel()",
        f"def wrapper({', '.join(names)}):",
        f"    return {function}({', '.join(arguments)})",
    ]
    # A mere typo needs no wrapper.
    foreign = any(name.lower() in _OURS for name in meant)
    return UsageError("\n".join(lines + advice if foreign else lines))


def _meant(name: str) -> str:
    word = name.lower()
    return _OURS.get(word) or next(iter(difflib.get_close_matches(word, PARAMETERS, n=1, cutoff=0.75)), "")
