"""An opened backend, with all that the harness knows about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rope_bench._bindings.protocol import Backend, Profile
from rope_bench._cases.case import FEATURES, NEW_POSITIONS, Case
from rope_bench._cases.planning import Scope
from rope_bench._cases.spelling import CHOICES, axis_name, spelled_axes
from rope_bench._devices.blame import kernel_code
from rope_bench._devices.choosing import device_named
from rope_bench._devices.cpu import Device
from rope_bench._devices.runtime import Runtime
from rope_bench._errors import Unavailable, UsageError
from rope_bench._stages.stage import Contract, Draw
from rope_reference._bound import Angles, Arithmetic


@dataclass
class Subject:
    backend: Backend
    profile: Profile
    device: Device  # holds its tensors
    runtime: Runtime  # runs its launches: that device, unless the backend brings its own
    contract: Contract
    guards_allocations: bool = True

    @property
    def scope(self) -> Scope:
        profile = self.profile
        declared = profile.axes, profile.takes_k, self._why_unsupported, profile.accepts, profile.interpreted
        return Scope(self.runtime.kind, *declared)

    def other_draw(self, case: Case) -> Draw:
        """What may change between two launches of one job."""
        # Positions may not change if the tables are made from them, nor before a backward pass.
        read = (
            case.source in ("position-table", "angles") and case.positions != "sequence" and not case.backward
        )
        live = NEW_POSITIONS in self.profile.accepts
        return Draw(data=1, positions=int(live and read), slots=int(live and case.store != "none"))

    def _why_unsupported(self, case: Case) -> str | None:
        with kernel_code(Unavailable, UsageError):
            return self.backend.why_unsupported(case)


def open_subject(
    backend: Backend, device: str | None, arithmetic: Arithmetic | None, angles: Angles | None
) -> Subject:
    with kernel_code(Unavailable, UsageError):
        profile = backend.open(device)
        profile, holder = replace(profile, axes=_spelled(profile.axes)), device_named(profile.tensors)
        for feature in set(profile.accepts) - set(FEATURES):
            raise UsageError.unknown("feature in Profile.accepts", feature, FEATURES)
    if not profile.device:
        name, driver = holder.names()
        profile = replace(profile, device=name, driver=driver)
    contract = Contract(
        arithmetic or profile.arithmetic, angles or profile.angles, profile.frequencies, profile.norm_rounding
    )
    return Subject(backend, profile, holder, profile.runtime or holder, contract)


def _spelled(axes: Mapping[str, Sequence[object]]) -> dict[str, Sequence[object]]:
    """A value that is spelled otherwise would match no case, and so go untested."""
    try:
        named = {axis_name(name): values for name, values in axes.items()}
        return named | spelled_axes(
            {a: v if isinstance(v, str) else list(v) for a, v in named.items() if a in CHOICES and v}
        )
    except UsageError as error:
        raise UsageError(f"Profile.axes: {error}") from None
