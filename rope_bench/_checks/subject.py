"""An opened backend, with all that the harness knows about it."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, get_args, get_type_hints

import torch

from rope_bench._bindings.protocol import Backend, Binding, Profile
from rope_bench._bindings.source import Source
from rope_bench._cases.case import (
    ASSUMPTIONS,
    AXES,
    CASTS,
    CONSTANT_POSITIONS,
    FEATURES,
    GIVEN_FREQUENCIES,
    Case,
    stages_of,
)
from rope_bench._cases.scope import Scope
from rope_bench._cases.spelling import axis_name, spelled_axes
from rope_bench._checks.lines import LineWatch
from rope_bench._devices.blame import kernel_code
from rope_bench._devices.choosing import device_named
from rope_bench._devices.device import Device
from rope_bench._devices.runtime import Runtime
from rope_bench._errors import NotDeclared, Unavailable, UsageError
from rope_bench._stages.specs import Terms, terms_of
from rope_bench._stages.stage import Contract, Draw
from rope_reference._bound import Angles, Arithmetic

# A kernel's own, in `verify`, whatever the count of cores. Few sizes are a multiple of it.
USUAL_THREADS = 3
_NO_SOURCE = Source()


@dataclass
class Subject:
    backend: Backend
    profile: Profile
    device: Device  # holds its tensors
    runtime: Runtime  # runs its launches: that device, unless the backend brings its own
    contract: Contract  # of a function's first variant; `contract_for` knows the others
    timing: bool = False  # it is then left to run as it would, on torch's threads and its autotuner's config
    source: Source = _NO_SOURCE
    lines: LineWatch = field(default_factory=lambda: LineWatch(_NO_SOURCE, False))
    guards_allocations: bool = True

    @property
    def binding(self) -> Binding | None:
        """None for a Backend of its own."""
        return self.profile._function.binding if self.profile._function else None

    @property
    def has_scalar_positions(self) -> bool:
        return self.binding is not None and self.binding.has_scalar_positions

    @property
    def returns_only_tables(self) -> bool:
        return self.binding is not None and self.binding.form.tables_only

    def begin(self, calls: Sequence[Case]) -> None:
        """A module meets these calls, and has met none before."""
        if self.binding:
            self.binding.begin(calls)

    @cached_property
    def scope(self) -> Scope:
        if (function := self.profile._function) is None:
            return self._scope(self.profile, "")
        variants = {omitted: self._scope(profile, omitted) for omitted, profile in function.variants.items()}
        return replace(self._scope(self.profile, function.omitted), variants=variants)

    def _scope(self, profile: Profile, omitted: str) -> Scope:
        def why_unsupported(case: Case) -> str | None:
            makes_them = profile.frequencies != "given" and case.source == "angles"
            if makes_them and case.scaling in GIVEN_FREQUENCIES and "scaling" not in profile.axes:
                return NotDeclared("makes its frequencies from a config, and none states these")
            with kernel_code(Unavailable, UsageError):
                return self.backend.why_unsupported(case) or None

        return Scope(
            self.runtime.kind,
            profile.axes,
            profile.takes_k,
            why_unsupported,
            _accepted(profile),
            self.profile.interpreted,
            self.profile.assumes,
            {**dict.fromkeys(sorted(self.profile.constants), ()), **self.source.constants},
            omitted,
            kinds=self.binding.kinds if self.binding else (),
            fixed=self.binding.fixed if self.binding else {},
        )

    def contract_for(self, case: Case) -> Contract:
        variants = self.profile._function.variants if self.profile._function else {}
        contract = replace(self.contract, frequencies=variants.get(case.omitted, self.profile).frequencies)
        # Tables in the case's dtype are what a cast asks for, and what a maker of tables is expected to give.
        in_dtype = case.arguments in CASTS or self.returns_only_tables
        return replace(contract, arithmetic="native") if in_dtype else contract

    def other_draw(self, case: Case) -> Draw:
        """What may change between two launches of one job."""
        # Positions may not change if the tables are made from them, nor before a backward pass.
        read = (
            case.source in ("position-table", "angles") and case.positions != "sequence" and not case.backward
        )
        live = CONSTANT_POSITIONS not in self.profile.assumes
        return Draw(data=1, positions=int(live and read and not self.has_scalar_positions), slots=int(live))

    def declared_limits(self, cases: Iterable[Case]) -> list[str]:
        """How it has narrowed its own test on these cases."""
        profile = self.profile
        limits = [f"assumes {assumption}" for assumption in profile.assumes]
        for term in dict.fromkeys(term for case in cases for spec in stages_of(case) for term in spec.limits):
            if (value := getattr(profile, term)) != getattr(Terms, term):
                limits.append(f'{term}="{value}"')
        return [*limits, *(profile._function.declined if profile._function else ())]

    def with_profile(self, profile: Profile) -> "Subject":
        """The same kernel on the same device."""
        names = {name: getattr(self.profile, name) for name in ("device", "driver", "library", "interpreted")}
        return replace(self, profile=replace(profile, **names))


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """For torch and OpenMP; 0 leaves them as they are."""
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def open_subject(
    backend: Backend,
    device: str | None,
    arithmetic: Arithmetic | None,
    angles: Angles | None,
    timing: bool = False,
    source: Source = _NO_SOURCE,
) -> Subject:
    """`source` is that of a Backend. A function brings its own."""
    own_threads = 0 if timing else USUAL_THREADS
    with kernel_code(Unavailable, UsageError), threads(own_threads):
        profile = backend.open(device)
        profile, holder = replace(profile, axes=_spelled(profile.axes)), device_named(profile.tensors)
        _refuse_unknown_names(profile)
    if not profile.device:
        with threads(own_threads):
            name, driver = holder.names()
        profile = replace(profile, device=name, driver=driver)
    asked: dict[str, Any] = {
        "arithmetic": arithmetic or profile.arithmetic,
        "angles": angles or profile.angles,
    }
    contract = Contract(**terms_of(profile) | asked, frequencies=profile.frequencies)
    source = profile._function.source if profile._function else source
    lines = LineWatch(_NO_SOURCE if timing else source, interpreted=holder.kind == "cpu")
    return Subject(backend, profile, holder, profile.runtime or holder, contract, timing, source, lines)


def _refuse_unknown_names(profile: Profile) -> None:
    for feature in sorted(set(profile.accepts) - set(FEATURES)):
        raise UsageError(
            f"Profile.accepts cannot hold {feature!r}. It names only the features that change a job's form: "
            f"{', '.join(FEATURES)}. A backend gets every other kind of case without asking"
        )
    known = (*ASSUMPTIONS.values(), CONSTANT_POSITIONS)
    for assumption in sorted(set(profile.assumes) - set(known)):
        raise UsageError.unknown("assumption in Profile.assumes", assumption, known)
    for term, kind in get_type_hints(Terms).items():
        if (value := getattr(profile, term)) not in get_args(kind):
            raise UsageError.unknown(f"value of Profile.{term}", value, get_args(kind))


def _accepted(profile: Profile) -> set[str]:
    """To list a feature's values is to accept it."""
    accepted = set(profile.accepts)
    for name, values in profile.axes.items():
        axis = AXES[name]
        only_adjusts_a_stage = axis.feature == axis.stage != name
        if axis.feature and not only_adjusts_a_stage and set(values) - {axis.default}:
            accepted.add(axis.feature)
    return accepted


def _spelled_values(name: str, values: object) -> Sequence[object]:
    if isinstance(values, range):
        return values  # which may be vast
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return spelled_axes({name: listed})[axis_name(name)] if listed else ()


def _spelled(axes: Mapping[str, Sequence[object]]) -> dict[str, Sequence[object]]:
    """A value that is spelled otherwise would match no case, and so go untested."""
    try:
        return {axis_name(name): _spelled_values(name, values) for name, values in axes.items()}
    except UsageError as error:
        raise UsageError(f"Profile.axes: {error}") from None
