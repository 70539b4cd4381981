"""What a function's parameter names and declaration say that it can run."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from rope_bench._bindings.declaration import Declaration
from rope_bench._bindings.orders import TOKEN_MAJOR, can_view
from rope_bench._bindings.parameters import FACTORS, PARAMETERS, PLACES, TABLES, Taken
from rope_bench._bindings.protocol import Form
from rope_bench._cases import scaling
from rope_bench._cases.case import GIVEN_FREQUENCIES, SPELLINGS, STRIDED_POSITIONS, Case, element_count
from rope_bench._cases.resolve import vary
from rope_bench._cases.spelling import CHOICES
from rope_bench._errors import NotDeclared, OutsideWhen, Refusal, UsageError
from rope_bench._operands.layouts import place
from rope_bench._stages.specs import stages_named
from rope_bench._wording import OUTSIDE_WHEN
from rope_reference._bound import Frequencies

_MOST_ELEMENTS_FOR_TABLES = 2**24  # more heads would show nothing new of a table


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What bears on a call, beside its own parameters and its declaration."""

    form: Form = field(default_factory=Form)
    stated: Sequence[Case] = ()  # the RoPEs that the run names, as a model's
    fixed: bool = False  # it has the one stated RoPE, and can be told of no other
    module: bool = False
    castable: bool = False
    built: frozenset[str] = frozenset()  # what its constructor is given
    in_config: frozenset[str] = frozenset({"config"})  # what the class of its `config` can hold


PLAIN_FUNCTION = Setting()


class Signature:
    """One way of calling it: with the parameters `names`. Raises UsageError if they do not go together."""

    def __init__(
        self, function: str, names: Collection[str], declared: Declaration, setting: Setting = PLAIN_FUNCTION
    ) -> None:
        self._name, self.setting, self.passed = function, setting, set(names)
        told = setting.in_config if "config" in names else frozenset()
        self.names = names = self.passed - {"config"} | told | setting.built
        self._tables_only = setting.form.tables_only
        # Such a table's caller looks the positions up in it.
        self.is_indexed = self._tables_only and "seq_len" in names and not names & PLACES
        # What the names imply need not be declared.
        declared = replace(declared, inplace=True) if "qkv" in names else declared
        self.declared = replace(declared, table_dtype="float32") if "freqs_cis" in names else declared
        self.takes_k, self._tables = bool(self.names & {"k", "qkv", "k_cache"}), bool(self.names & TABLES)
        self._rows = {name: row for name, row in PARAMETERS.items() if name in names}
        self.stages = stages_named(names, self.declared)
        if problem := next(self._problems(), None):
            raise UsageError(f"{function}{problem}")
        self._stage_axes: Taken = {}
        try:
            for spec in self.stages:
                self._stage_axes |= spec.takes(names, self.declared)
        except ValueError as error:
            raise UsageError(f"{function}: {error}") from None

    @property
    def without_gradient(self) -> str:
        """What keeps autograd from running it backward, if anything does."""
        if self._tables_only:
            return "a maker of tables"
        stages = (f"a chain with the stage {spec.name}" for spec in self.stages if not spec.differentiable)
        names = (
            f"a function that takes {name}" for name in ("qkv", "q_out", "q_input") if name in self.names
        )
        return next(stages, "") or next(names, "")

    @property
    def is_differentiable(self) -> bool:
        return not self.without_gradient

    @property
    def may_have_a_backward(self) -> bool:
        """Whether only running it can tell."""
        undeclared = self.declared.backward is None and self.declared.arrays == "torch"
        return undeclared and self.is_differentiable

    def _problems(self) -> Iterator[str]:
        declared, names = self.declared, self.names
        inputs = names & {"x", "q", "k", "qkv"}
        if inputs not in ({"x"}, {"q"}, {"q", "k"}, {"qkv"}) and (inputs or not self._tables_only):
            yield " must take either x, or q and k, or qkv"
        if self.stages and ("x" in names or not self.takes_k):
            yield ": a fused kernel takes q and k, or qkv"
        if len(names & {"cos", "sin"}) == 1 or not (names & FACTORS or self.setting.fixed):
            yield " must take cos and sin, or inv_freq, or base, or config, or a table of another form"
        for name, row in self._rows.items():
            if lack := row.lacks(names, declared):
                yield f": {name} {lack}"
        if "q_out" in names and ("k_out" in names) != ("k" in names and "k_cache" not in names):
            yield ": q_out goes with k_out, unless k has a cache"
        if "q_input" in names and not all(spec.differentiable for spec in self.stages):
            yield f": q_input is for a backward pass, and {self.without_gradient} has no gradient"
        if declared.order == "sd" and "x" not in names:
            yield ': order="sd" is for a function of x'
        if declared.arrays != "torch" and declared.backward:
            yield ': backward is checked through autograd, so it needs arrays="torch"'
        if declared.arrays == "jax" and (declared.inplace or names & {"out", "q_out", "inplace", "k_cache"}):
            yield ": a JAX array cannot be written, so return the result"

    @property
    def frequencies(self) -> Frequencies:
        if "config" in self.names or self.setting.fixed:
            return "scaled"
        return "made" if "base" in self.names else "given"

    def axes(self, backward_found: bool = False) -> dict[str, Sequence[object]]:
        declared, names = self.declared, self.names
        backward = self.is_differentiable and (
            declared.backward or (backward_found and self.may_have_a_backward)
        )
        given = "config" not in names and (self._tables or "inv_freq" in names)
        axes: Taken = {
            "dtype": tuple(dtype for dtype in CHOICES["dtype"] if dtype in declared.dtypes),
            "source": self._sources(),
            "conjugate": (False,),
            "backward": (False, True) if backward else (False,),
            "arguments": self._arguments(),
            "pairing": (declared.pairing,),
            "output_pairing": (declared.output_pairing or declared.pairing,),
            "scaling": tuple(s for s in CHOICES["scaling"] if given or s not in GIVEN_FREQUENCIES),
            "out_layout": ("same",),
            "positions": None
            if (self._tables and declared.tables_by_token) or self.is_indexed
            else ("sequence",),
            "sections": ("none",),
        }
        if declared.inplace is True:
            axes["inplace"] = (True, False) if backward else (True,)
        elif not names & {"inplace", "out"}:
            axes["inplace"] = (False,)
        if not (backward or self.may_have_a_backward):
            axes["context"] = tuple(context for context in CHOICES["context"] if context != "autograd")
        if self._tables:
            # float32 tables beside float32 tensors are spelled "same".
            axes["table_dtype"] = ("same",) if declared.table_dtype == "same" else ("float32", "same")
        if "q" in names and not self.takes_k:
            axes["k_heads"] = (0,)
        if declared.arrays == "jax":
            axes["layout"] = ("contiguous",)  # it has no strides
        elif declared.order == "sbhd":
            axes["layout"] = tuple(dict.fromkeys(("seq-first", *CHOICES["layout"])))
        for row in self._rows.values():
            axes |= row.takes(names, declared)
        axes |= self._stage_axes | self._by_setting()
        return {axis: values for axis, values in axes.items() if values is not None}

    def _by_setting(self) -> Taken:
        setting, axes = self.setting, Taken()
        if self.declared.order == "sd":
            axes |= {"batch": (1,), "heads": (1,), "k_heads": (1, 0)}
        if self._tables_only:
            axes |= {"layout": ("contiguous",), "data": ("normal",)}
        if setting.fixed:
            axes["scaling"] = None
        # The direction is the model's, if nothing can be told of it or the harness does the turning.
        if setting.stated and (setting.fixed or self._tables_only) and "conjugate" not in self.names:
            axes["conjugate"] = tuple(dict.fromkeys(rope.conjugate for rope in setting.stated))
        if setting.module and self.names >= {"config", "positions"} and self._is_stated("sections", "none"):
            axes["sections"] = None
        return axes

    def _is_stated(self, attribute: str, other_than: object) -> bool:
        return any(getattr(rope, attribute) != other_than for rope in self.setting.stated)

    def _arguments(self) -> tuple[str, ...]:
        strided = self.declared.arrays != "jax"
        takes = {
            "plain": True,
            "table-halves": "cos" in self.names and strided,
            "rewritten-tables": self._tables,
            "sliced-positions": bool(self.names & {"positions", "offsets", "cache_seqlens"}) and strided,
            "transposed-positions": "positions" in self.names and strided,
            "expanded-positions": "positions" in self.names and strided,
            "rewritten-weights": True,
            "cast": self.setting.castable,
            "default-dtype": bool(self.setting.built),
            **{kind: spelling in self.setting.form.spellings[1:] for kind, spelling in SPELLINGS.items()},
        }
        return tuple(kind for kind, taken in takes.items() if taken)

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
        by_row = "position-table" if self.names & PLACES else "table"
        return (by_row, "one-row") if "use_1_row_sin_cos" in self.names else (by_row,)

    def why_unsupported(self, case: Case) -> Refusal | None:
        if reason := next(self._lacks(case), None) or next(self._cannot_be_told(case), None):
            return NotDeclared(reason)
        return None if self._wanted(case) else OutsideWhen(OUTSIDE_WHEN)

    def _lacks(self, case: Case) -> Iterator[str]:
        declared, names = self.declared, self.names
        if case.output_pairing != (declared.output_pairing or case.pairing):
            yield "writes pairs as it reads them"
        if not self.setting.fixed:
            yield from self._lacks_of_the_span(case)
        by_autograd = case.backward and "q_input" not in names
        if by_autograd and case.inplace:
            yield "autograd does not return gradients in place"
        if declared.inplace is True and not (case.inplace or by_autograd):
            yield "always overwrites its inputs"
        if declared.inplace == "may" and case.layout == "expanded" and not by_autograd:
            yield "may overwrite its inputs"
        if case.source == "head-table" and self.takes_k and case.k_heads != case.heads:
            yield "one table for each head cannot serve both q and k"
        if self._tables and "freqs" not in names:
            if case.dtype != "float32" and case.table_dtype != declared.table_dtype:
                yield f"takes table_dtype = {declared.table_dtype}"
        elif "config" not in names and not self.setting.fixed:
            if not names & {"inv_freq", "freqs"} and not scaling.is_unscaled(case):
                yield "makes unscaled frequencies"
            if "magnitude" not in names and scaling.frequencies(case)[1] != 1:
                yield "does not take magnitude"
        if self._tables_only and element_count(case) > _MOST_ELEMENTS_FOR_TABLES:
            yield "makes only tables, which smaller cases show as well"

    def _lacks_of_the_span(self, case: Case) -> Iterator[str]:
        declared, names = self.declared, self.names
        by_config = self._tables_only and "config" in names and self._is_stated("rotary_start", 0)
        if case.rotary_start and "rotary_start" not in names and not by_config:
            yield "does not take rotary_start"
        if not case.partial:
            return
        told = names & {*TABLES, "inv_freq", "rotary_dim", "partial_rotary_factor"}
        # Many a module reads the config of a family that always rotates the whole head.
        if "config" in names and (not self.setting.module or self._is_stated("partial", False)):
            told = {"config"}
        if declared.partial is None and not told and names & {"dim", "config"}:
            yield "rotates the whole head, unless partial=true is declared"
        elif declared.partial is False or not (told or names & {"dim", "config"}):
            yield "rotates the whole head only"

    def _cannot_be_told(self, case: Case) -> Iterator[str]:
        """Reasons why the function's parameters cannot express the case."""
        names, order = self.names, self.declared.order
        yield from filter(None, (row.declines(names, case) for row in self._rows.values()))
        if order not in TOKEN_MAJOR:
            return
        layouts = {case.layout, "contiguous" if case.out_layout != "same" else case.layout}
        if not all(can_view(view, order) for layout in layouts for _, view in place(case, layout).values()):
            yield f'this layout cannot be viewed in the order "{order}"'
        told = names & (PLACES - {"offsets", "offset"}) or (self._tables and self.declared.tables_by_token)
        if case.batch > 1 and (not told or (case.arguments in STRIDED_POSITIONS and case.seq > 1)):
            yield "takes the tokens of one sequence"
        knows_a_head = names & {"head_dim", "heads", "config"} or self.setting.fixed
        if order == "flat" and case.partial and not knows_a_head:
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
