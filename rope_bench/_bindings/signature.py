"""What a function's parameter names and declaration say that it can run."""

import inspect
from collections.abc import Callable
from typing import Any

from rope_bench._bindings.declaration import Declaration
from rope_bench._bindings.parameters import ALWAYS, PARAMETERS, TENSORS
from rope_bench._cases import scaling
from rope_bench._cases.case import ASSUMPTIONS, NEW_POSITIONS, Case
from rope_bench._cases.resolve import vary
from rope_bench._cases.spelling import CHOICES
from rope_bench._errors import NotDeclared, OutsideWhen, Refusal, UsageError
from rope_bench._stages.operation import stage_classes
from rope_bench._wording import OUTSIDE_WHEN
from rope_reference._bound import Frequencies

_BOTH = (False, True)


class Signature:
    def __init__(self, function: Callable[..., Any], declared: Declaration) -> None:
        self.declared = declared
        self._name = getattr(function, "__name__", type(function).__name__)
        # A torch module is called through a wrapper that names nothing.
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        known = (*TENSORS, *PARAMETERS)
        self.names = {
            p.name for p in named if p.name in (known if p.default is p.empty else (*TENSORS, *ALWAYS))
        }
        self.untested = [p.name for p in named if p.name not in self.names]
        for parameter in named:
            if parameter.name not in known and parameter.default is parameter.empty:
                problem = UsageError.unknown("parameter", parameter.name, known)
                raise UsageError(f"{self._name}: {problem} (any other parameter needs a default)")
            if parameter.name in self.names and parameter.kind is parameter.POSITIONAL_ONLY:
                raise UsageError(f"{self._name}: {parameter.name} is passed by keyword, so remove the '/'")
        self._refuse_incomplete()

    def _refuse_incomplete(self) -> None:
        if self.names & {"x", "q", "k"} not in ({"x"}, {"q", "k"}):
            raise UsageError(f"{self._name} must take either x, or q and k")
        if "out" in self.names and "x" not in self.names:
            raise UsageError(f"{self._name}: out goes with x, not with q and k")
        if len(self.names & {"cos", "sin"}) == 1 or not self.names & {"cos", "inv_freq", "base", "config"}:
            raise UsageError(f"{self._name} must take cos and sin, or inv_freq, or base, or config")

    @property
    def frequencies(self) -> Frequencies:
        return "scaled" if "config" in self.names else "made" if "base" in self.names else "given"

    def axes(self) -> dict[str, tuple[object, ...]]:
        declared, names = self.declared, self.names
        axes: dict[str, tuple[object, ...]] = {
            "dtype": tuple(dtype for dtype in CHOICES["dtype"] if dtype in declared.dtypes),
            "source": self._sources(),
            "conjugate": _BOTH if "conjugate" in names else (False,),
            "backward": _BOTH if declared.backward else (False,),
        }
        if "interleaved" not in names:
            axes["pairing"] = (declared.pairing,)
            axes["output_pairing"] = (declared.output_pairing or declared.pairing,)
        elif declared.output_pairing:
            axes["output_pairing"] = (declared.output_pairing,)
        if declared.inplace:
            axes["inplace"] = (True, False) if declared.backward else (True,)
        elif not names & {"inplace", "out"}:
            axes["inplace"] = (False,)
        if declared.backward:
            axes["context"] = CHOICES["context"]
        if "out" not in names:
            axes["out_layout"] = ("same",)
        if "cos" in names:
            # float32 tables beside float32 tensors are spelled "same".
            axes["table_dtype"] = ("same",) if declared.table_dtype == "same" else ("float32", "same")
        if "positions" not in names and ("cos" not in names or declared.tables == "pairs"):
            axes["positions"] = ("sequence",)
        if not {"pair_axis", "positions"} <= names:
            axes["sections"] = ("none",)
        for name, stage in stage_classes().items():
            if names.intersection(stage.parameters):
                axes[name] = CHOICES[name][1:]
        return axes

    def accepts(self) -> list[str]:
        """A function is handed plain tensors, so it takes each feature whose arguments it names."""
        names = self.names
        features = ["prompts", *["mixed-layouts"] * ("k" in names), *["autograd"] * self.declared.backward]
        features += ["table-halves", "rewritten-tables"] * ("cos" in names)
        features += ["sliced-positions", NEW_POSITIONS] * ("positions" in names)
        return [feature for feature in features if ASSUMPTIONS.get(feature) not in self.declared.assumes]

    def _sources(self) -> tuple[str, ...]:
        if "cos" not in self.names:
            return ("angles",)
        if self.declared.tables == "full":
            return ("batch-table", "full-table")
        if self.declared.tables == "broadcast":
            return ("table", "batch-table", "one-row", "head-table")
        by_row = "position-table" if "positions" in self.names else "table"
        return (by_row, "one-row") if "use_1_row_sin_cos" in self.names else (by_row,)

    def why_unsupported(self, case: Case) -> Refusal | None:
        if reason := self._why_not_declared(case):
            return NotDeclared(reason)
        return None if self._wanted(case) else OutsideWhen(OUTSIDE_WHEN)

    def _why_not_declared(self, case: Case) -> str | None:
        declared, names = self.declared, self.names
        if case.output_pairing != (declared.output_pairing or case.pairing):
            return "writes pairs as it reads them"
        if case.rotary_start and "rotary_start" not in names:
            return "does not take rotary_start"
        if case.partial and not (declared.partial and names & {"cos", "inv_freq", "config", "rotary_dim"}):
            return "rotates the whole head only"
        if case.backward and case.inplace:
            return "autograd does not return gradients in place"
        if declared.inplace and not (case.inplace or case.backward):
            return "always overwrites its inputs"
        if "cos" in names:
            if case.dtype != "float32" and case.table_dtype != declared.table_dtype:
                return f"takes table_dtype = {declared.table_dtype}"
            if case.source == "head-table" and "k" in names and case.k_heads != case.heads:
                return "one table for each head cannot serve both q and k"
        elif "config" not in names:
            if "inv_freq" not in names and not scaling.is_unscaled(case):
                return "makes unscaled frequencies"
            if "magnitude" not in names and scaling.frequencies(case)[1] != 1:
                return "does not take magnitude"
        return None

    def _wanted(self, case: Case) -> bool:
        if (when := self.declared.when) is None:
            return True
        # A function of x is called once for q and once for k.
        for_k = vary(case, heads=case.k_heads, k_heads=0) if "x" in self.names and case.k_heads else None
        try:
            return bool(when(case)) and (for_k is None or bool(when(for_k)))
        except Exception as error:
            raise UsageError(f"{self._name}: its `when` raised {type(error).__name__}: {error}") from None
