"""The list of stages, and the types that are put together from their specs. Only this file names them all."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import msgspec

from rope_bench._stages.append.spec import AppendOptions, AppendSpec
from rope_bench._stages.attention.spec import AttentionAxes, AttentionOptions, AttentionSpec
from rope_bench._stages.fp8.spec import Fp8Axes, Fp8Options, Fp8Spec
from rope_bench._stages.norm.spec import NormAxes, NormOptions, NormSpec, NormTerms
from rope_bench._stages.rotation.spec import RotationAxes, RotationSpec, RotationTerms
from rope_bench._stages.spec import Spec
from rope_bench._stages.store.spec import StoreAxes, StoreOptions, StoreSpec, StoreTerms

# In the order in which they usually run.
SPECS = (NormSpec(), ROTATION := RotationSpec(), Fp8Spec(), StoreSpec(), AppendSpec(), AttentionSpec())
OPTIONAL = tuple(spec for spec in SPECS if spec is not ROTATION)
# Each term from its tightest value to its loosest.
PRECISION = {term: values for spec in (ROTATION, *OPTIONAL) for term, values in spec.precision.items()}


@dataclass(frozen=True, kw_only=True)
class Terms(StoreTerms, NormTerms, RotationTerms):
    """What a function or a Backend declares about how it is to be judged."""


@dataclass(frozen=True, kw_only=True)
class StageOptions(AttentionOptions, AppendOptions, StoreOptions, Fp8Options, NormOptions):
    """What a function declares about what it computes. A Backend reads that off the case."""


if TYPE_CHECKING:

    class Case(NormAxes, Fp8Axes, StoreAxes, AttentionAxes, frozen=True, kw_only=True): ...

else:
    # At run time, a Struct can have only one base with fields.
    _added = {
        axis.name: (axis.name, axis.type, axis.default)
        for spec in OPTIONAL
        for axis in msgspec.structs.fields(spec.axes)
        if axis.name not in RotationAxes.__struct_fields__
    }
    Case = msgspec.defstruct("Case", [*_added.values()], bases=(RotationAxes,), module=__name__, kw_only=True)


def stages_named(names: Collection[str], options: StageOptions) -> list[Spec]:
    """The optional stages of a function with these parameters."""

    def among(own: set[str]) -> list[Spec]:
        return [s for s in OPTIONAL if s.is_declared(options) or any(map(own.intersection, s.parameters))]

    return among(set(names).difference(*(spec.shares for spec in among(set(names)))))


def terms_of(declared: Terms) -> dict[str, Any]:
    return {term.name: getattr(declared, term.name) for term in fields(Terms)}
