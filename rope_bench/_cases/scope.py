"""What one backend can run."""

import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from rope_bench._cases.case import ASSUMPTIONS, AXES, BY_A_MODEL, CONSTANT_POSITIONS, OPT_IN_AXES, Case
from rope_bench._cases.grid import Axes
from rope_bench._cases.resolve import takes
from rope_bench._cases.steering import Constants
from rope_bench._errors import Assumed, NotDeclared, OtherForm, Refusal
from rope_bench._stages.spec import Axis

# Spellings whose meaning depends on the other axes.
_RELATIVE = (("output_pairing", "same"), ("rotary_start", "end"))


@dataclass(frozen=True)
class Scope:
    device_kind: str
    axes: Mapping[str, Sequence[object]]
    takes_k: bool
    predicate: Callable[[Case], str | None]
    accepts: Collection[str] = ()
    interpreted: bool = False
    assumes: Collection[str] = ()
    constants: Constants = field(default_factory=dict)  # from the kernel's source
    omitted: str = ""  # the optional parameters that a function is called without
    # The function's other ways of being called, by what they omit.
    variants: Mapping[str, "Scope"] = field(default_factory=dict)
    kinds: Collection[str] = ()  # as a grid's `only` names them
    fixed: Axes = field(default_factory=dict)  # of a subject with one RoPE: they replace those of every grid

    def why_unsupported(self, case: Case) -> Refusal | None:
        if case.omitted in self.variants:
            return self.variants[case.omitted].why_unsupported(case)
        if case.omitted != self.omitted:
            return NotDeclared(f"cannot be called without {case.omitted or 'leaving a parameter out'}")
        for axis, allowed in self.axes.items():
            if not takes(case, axis, allowed):
                return OtherForm(f"does not take {axis} = {getattr(case, axis)}")
        for axis, known in self._closed_axes:
            if getattr(case, axis) != known.default:
                return NotDeclared(f"does not accept the feature {known.feature}")
        broken = CONSTANT_POSITIONS if case.calls == "decoding" else None
        for assumption in (ASSUMPTIONS.get(case.arguments), broken):
            if assumption in self.assumes:
                return Assumed(f"assumes {assumption}")
        if not self.opts_in("arguments", case.arguments):
            return OtherForm(f"does not take arguments = {case.arguments}")
        reason = self.predicate(case)
        return reason if reason is None or isinstance(reason, Refusal) else Refusal(reason)

    def opts_in(self, axis: str, value: object) -> bool:
        if axis == "arguments":
            offered = value not in BY_A_MODEL or value in self.axes.get(axis, ())
            return offered and ASSUMPTIONS.get(str(value)) not in self.assumes
        known = AXES[axis]
        return not known.feature or value == known.default or self._accepts(known)

    def _accepts(self, axis: Axis) -> bool:
        return any(feature in self.accepts for feature in (axis.feature, *axis.shared_with))

    @cached_property
    def _closed_axes(self) -> list[tuple[str, Axis]]:
        """Those that must have their defaults."""
        return [(name, axis) for name, axis in OPT_IN_AXES.items() if not self._accepts(axis)]

    def supports(self, case: Case | None) -> bool:
        return case is not None and self.why_unsupported(case) is None

    def narrowed(self, axes: Axes) -> Axes:
        """Without the values that it has ruled out in advance. Its `predicate` may refuse more."""
        narrowed = {axis: tuple(v for v in values if self._allows(axis, v)) for axis, values in axes.items()}
        return narrowed if self.takes_k else narrowed | {"k_heads": (0,)}

    def _allows(self, axis: str, value: object) -> bool:
        if axis in AXES and not self.opts_in(axis, value):
            return False
        if axis not in self.axes or (axis, value) in _RELATIVE:
            return True
        taken = self.axes[axis]
        if axis in ("scaling", "sections"):
            return _kind(value) in map(_kind, taken)
        # A share, its own or the grid's, is a count only once the other sizes are known.
        shares = [n for n in (value, *itertools.islice(taken, 64)) if type(n) is not int]
        return value in taken or (axis in ("k_heads", "rotary_dim", "rotary_start") and bool(shares))


def _kind(value: object) -> str:
    """Without the parameters of a scaling, or the sizes of sections."""
    return re.split("[{:]", str(value))[0]
