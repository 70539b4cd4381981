"""What a function's parameter names and declaration say that it can run."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rope_bench._bindings.declaration import Declaration
from rope_bench._bindings.misnamed import misnamed
from rope_bench._bindings.orders import TOKEN_MAJOR, can_view
from rope_bench._bindings.parameters import ALWAYS, KNOWN, TABLES, TENSORS
from rope_bench._cases import scaling
from rope_bench._cases.case import ASSUMPTIONS, NEW_POSITIONS, RAGGED, Case
from rope_bench._cases.resolve import vary
from rope_bench._cases.spelling import CHOICES
from rope_bench._errors import NotDeclared, OutsideWhen, Refusal, UsageError
from rope_bench._operands.layouts import place
from rope_bench._stages.operation import stage_classes
from rope_bench._wording import OUTSIDE_WHEN
from rope_reference._bound import Frequencies

_BOTH = (False, True)


class Signature:
    def __init__(self, function: Callable[..., Any], declared: Declaration) -> None:
        self._name = getattr(function, "__name__", type(function).__name__)
        # A torch module is called through a wrapper that names nothing.
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        wanted = [p for p in named if p.default is p.empty or p.name in (*TENSORS, *ALWAYS)]
        names = self.names = {p.name for p in wanted}
        self.untested = [p.name for p in named if p.name not in names]
        if not names <= set(KNOWN):
            raise misnamed(self._name, wanted, in_python=not hasattr(function, "_rope_bench_bind"))
        if positional := [p.name for p in wanted if p.kind is p.POSITIONAL_ONLY]:
            raise UsageError(f"{self._name}: {positional[0]} is passed by keyword, so remove the '/'")
        # What the names imply need not be declared.
        declared = replace(declared, inplace=True) if "qkv" in names else declared
        self.declared = replace(declared, table_dtype="float32") if "freqs_cis" in names else declared
        self.takes_k, self._tables = bool(names & {"k", "qkv"}), bool(names & TABLES)
        self._placed = bool(names & {"positions", "offsets", "cu_seqlens"})
        if problem := next(self._problems(), None):
            raise UsageError(f"{self._name}{problem}")
        self._stages = {
            n: stage for n, stage in stage_classes().items() if names.intersection(stage.parameters)
        }
        self._stage_axes: dict[str, tuple[object, ...]] = {}
        try:
            for stage in self._stages.values():
                self._stage_axes |= stage.axes_for(names, vars(self.declared))
        except ValueError as error:
            raise UsageError(f"{self._name}: {error}") from None

    def _problems(self) -> Iterator[str]:
        declared, names = self.declared, self.names
        if names & {"x", "q", "k", "qkv"} not in ({"x"}, {"q", "k"}, {"qkv"}):
            yield " must take either x, or q and k, or qkv"
        if "x" in names and any(names.intersection(stage.parameters) for stage in stage_classes().values()):
            yield ": a fused kernel takes q and k, or qkv"
        if "out" in names and "x" not in names:
            yield ": out goes with x, not with q and k"
        if len(names & {"cos", "sin"}) == 1 or not names & {*TABLES, "inv_freq", "base", "config"}:
            yield " must take cos and sin, or inv_freq, or base, or config, or a table of another form"
        if "freqs" in names and len(names & TABLES) > 1:
            yield ": freqs takes the place of the other tables"
        if names & {"cos_sin_cache", "freqs_cis"} and declared.tables != "pairs":
            yield f': tables="{declared.tables}" is for cos and sin, or freqs'
        if "qkv" in names and (declared.order != "flat" or declared.backward):
            yield ': qkv needs @rope_bench.kernel(order="flat"), and has no backward pass'
        if names & {"cu_seqlens", "max_seqlen"} and declared.order not in TOKEN_MAJOR:
            yield ': cu_seqlens and max_seqlen need @rope_bench.kernel(order="thd")'
        if "sections" in names and "positions" not in names:
            yield ": sections goes with positions"
        if declared.arrays != "torch" and declared.backward:
            yield ': backward is checked through autograd, so it needs arrays="torch"'
        if declared.arrays == "jax" and (declared.inplace or names & {"out", "inplace", "k_cache"}):
            yield ": a JAX array cannot be written, so return the result"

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
        if declared.inplace is True:
            axes["inplace"] = (True, False) if declared.backward else (True,)
        elif not names & {"inplace", "out"}:
            axes["inplace"] = (False,)
        if declared.backward:
            axes["context"] = CHOICES["context"]
        if "out" not in names:
            axes["out_layout"] = ("same",)
        if "freqs" in names:
            axes["table_of"] = ("angles",)
        elif self._tables:
            # float32 tables beside float32 tensors are spelled "same".
            axes["table_dtype"] = ("same",) if declared.table_dtype == "same" else ("float32", "same")
        if kinds := self._position_kinds():
            axes["positions"] = kinds
        if not ("positions" in names and names & {"pair_axis", "sections"}):
            axes["sections"] = ("none",)
        if declared.position_dtypes != ("int64",) and names & {"positions", "offsets"}:
            axes["position_dtype"] = declared.position_dtypes
        if "qkv" in names:
            axes |= {"layout": ("packed-qkv",), "packed_v": (True,)}
        elif declared.arrays == "jax":
            axes["layout"] = ("contiguous",)  # it has no strides
        elif declared.order == "sbhd":
            axes["layout"] = tuple(dict.fromkeys(("seq-first", *CHOICES["layout"])))
        return axes | self._stage_axes

    def _position_kinds(self) -> tuple[str, ...]:
        """Empty for all."""
        names = self.names
        if "cu_seqlens" in names:
            return ("sequence", "ragged", *("offset", "ragged-offset") * ("offsets" in names))
        if "offsets" in names:
            return ("offset", "sequence", "scattered", "upper")
        by_token = "positions" in names or (self._tables and self.declared.tables != "pairs")
        return () if by_token else ("sequence",)

    def accepts(self) -> list[str]:
        """A function is handed plain tensors, so it takes each feature whose arguments it names."""
        names, declared = self.names, self.declared
        strided = declared.arrays != "jax"
        takes = {
            **dict.fromkeys(("prompts", "ragged", *self._stages), True),
            "mixed-layouts": "k" in names,
            "autograd": declared.backward,
            "table-halves": "cos" in names and strided,
            "rewritten-tables": self._tables,
            "sliced-positions": "positions" in names and strided,
            NEW_POSITIONS: bool(names & {"positions", "offsets", "slots"}),
            # `config` can express neither of these, and `base` gives only the plain frequencies.
            "imrope": not names & {"config", "sections"},
            "given-frequencies": "config" not in names and (self._tables or "inv_freq" in names),
        }
        return [
            name for name, taken in takes.items() if taken and ASSUMPTIONS.get(name) not in declared.assumes
        ]

    def _sources(self) -> tuple[str, ...]:
        if not self._tables:
            return ("angles",)
        if self.declared.tables == "full":
            return ("batch-table", "full-table")
        if self.declared.tables == "broadcast":
            by_token = self.declared.order in TOKEN_MAJOR
            return (
                ("batch-table", "head-table")
                if by_token
                else ("table", "batch-table", "one-row", "head-table")
            )
        by_row = "position-table" if self._placed else "table"
        return (by_row, "one-row") if "use_1_row_sin_cos" in self.names else (by_row,)

    def why_unsupported(self, case: Case) -> Refusal | None:
        if reason := next(self._lacks(case), None) or next(self._cannot_be_told(case), None):
            return NotDeclared(reason)
        return None if self._wanted(case) else OutsideWhen(OUTSIDE_WHEN)

    def _lacks(self, case: Case) -> Iterator[str]:
        declared, names = self.declared, self.names
        if case.output_pairing != (declared.output_pairing or case.pairing):
            yield "writes pairs as it reads them"
        if case.rotary_start and "rotary_start" not in names:
            yield "does not take rotary_start"
        if case.partial and not (declared.partial and names & {*TABLES, "inv_freq", "config", "rotary_dim"}):
            yield "rotates the whole head only"
        if case.backward and case.inplace:
            yield "autograd does not return gradients in place"
        if declared.inplace is True and not (case.inplace or case.backward):
            yield "always overwrites its inputs"
        if declared.inplace == "may" and case.layout == "expanded" and not case.backward:
            yield "may overwrite its inputs"
        if case.source == "head-table" and self.takes_k and case.k_heads != case.heads:
            yield "one table for each head cannot serve both q and k"
        if self._tables and "freqs" not in names:
            if case.dtype != "float32" and case.table_dtype != declared.table_dtype:
                yield f"takes table_dtype = {declared.table_dtype}"
        elif "config" not in names:
            if not names & {"inv_freq", "freqs"} and not scaling.is_unscaled(case):
                yield "makes unscaled frequencies"
            if "magnitude" not in names and scaling.frequencies(case)[1] != 1:
                yield "does not take magnitude"

    def _cannot_be_told(self, case: Case) -> Iterator[str]:
        """Reasons why the function's parameters cannot express the case."""
        names, order = self.names, self.declared.order
        if "sections" in names and "alternating" not in names and case.sections.startswith("alternating"):
            yield "does not take alternating"
        if "offsets" in names and case.positions not in ("offset", "sequence", *RAGGED) and case.seq != 1:
            yield "takes one offset for each sequence, not a position for each token"
        if "qkv" in names and not case.k_heads:
            yield "qkv needs key heads"
        if order not in TOKEN_MAJOR:
            return
        layouts = {case.layout, "contiguous" if case.out_layout != "same" else case.layout}
        if not all(can_view(view, order) for layout in layouts for _, view in place(case, layout).values()):
            yield f'this layout cannot be viewed in the order "{order}"'
        told = names & {"positions", "cu_seqlens"} or (self._tables and self.declared.tables != "pairs")
        if case.batch > 1 and (not told or (case.arguments == "sliced-positions" and case.seq > 1)):
            yield "takes the tokens of one sequence"
        if order == "flat" and case.partial and not names & {"head_dim", "heads", "config"}:
            yield "cannot tell where a head ends"

    def _wanted(self, case: Case) -> bool:
        if (when := self.declared.when) is None:
            return True
        # A function of x is called once for q and once for k.
        for_k = vary(case, heads=case.k_heads, k_heads=0) if "x" in self.names and case.k_heads else None
        try:
            return bool(when(case)) and (for_k is None or bool(when(for_k)))
        except Exception as error:
            raise UsageError(f"{self._name}: its `when` raised {type(error).__name__}: {error}") from None
