"""The ways in which a function can be called: with its optional parameters, and without them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from rope_bench._bindings.declaration import Declaration
from rope_bench._bindings.names import Named
from rope_bench._bindings.parameters import PARAMETERS
from rope_bench._bindings.signature import PLAIN_FUNCTION, Setting, Signature
from rope_bench._errors import UsageError

_Names: TypeAlias = frozenset[str]

_RIVALS = [{name, rival} for name, row in PARAMETERS.items() for rival in row.rivals.split() if rival != name]


class Variants(NamedTuple):
    signatures: dict[str, Signature]  # by what they omit; first the fullest of those with the fewest stages
    untested: list[str]  # the parameters that never get a value


def variants_of(named: Named, declared: Declaration, setting: Setting = PLAIN_FUNCTION) -> Variants:
    signatures = _signatures(named, declared, setting)
    signatures.sort(key=lambda signature: (len(signature.stages), -len(signature.names)))
    if declared.backward and not any(signature.is_differentiable for signature in signatures):
        raise UsageError(
            f"{named.label}: backward=True cannot be checked, "
            f"as {signatures[0].without_gradient} has no gradient"
        )
    given = {parameter for signature in signatures for parameter in signature.passed}
    tested = {named.parameters[ours].name for ours in given}
    return Variants(
        {"+".join(sorted(given - signature.passed)): signature for signature in signatures},
        [name for name in named.all if name not in tested],
    )


def _signatures(named: Named, declared: Declaration, setting: Setting) -> list[Signature]:
    required, defaults = frozenset[str](), {}
    for name, parameter in named.parameters.items():
        rule = PARAMETERS[name].despite_default
        if not named.is_optional(name) or (rule and rule(set(named.parameters))):
            required |= {name}
        elif not rule:
            defaults[name] = parameter.default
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
                found[names] = found.get(names) or Signature(named.label, names, declared, setting)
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
