"""The function form of a kernel, built on the Backend protocol."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch

from rope_bench._bindings import tables
from rope_bench._bindings.arrays import ARRAYS
from rope_bench._bindings.configs import ALL_SPELLINGS
from rope_bench._bindings.construction import ConfigMaker
from rope_bench._bindings.declaration import Declaration, declaration_of, innermost
from rope_bench._bindings.gradients import INPUTS, Graph, trained_together
from rope_bench._bindings.job import Job, Rig, rig_of
from rope_bench._bindings.names import Named
from rope_bench._bindings.orders import ordered, restored, shape_in
from rope_bench._bindings.parameters import FACTORS, PARAMETERS, TABLES, Call
from rope_bench._bindings.protocol import Form, FunctionProfile, Profile
from rope_bench._bindings.signature import Setting, Signature
from rope_bench._bindings.source import Source, python_source
from rope_bench._bindings.variants import variants_of
from rope_bench._cases.case import ROPE_AXES, SPELLINGS, Case
from rope_bench._cases.grid import Axes
from rope_bench._cases.scaling import context_length, longest_context, rope_config
from rope_bench._devices.blame import own_code
from rope_bench._devices.runtime import Launch
from rope_bench._errors import NoOwnBackward, NotDeclared, UsageError, WrongShape
from rope_bench._interpreter import holds_interpreted_kernel
from rope_bench._stages.specs import terms_of

_Tensors = Sequence[torch.Tensor]


class FunctionBackend:
    """Calls a function with the arguments that it names. A launch is that call, and no conversion."""

    is_module = False

    def __init__(
        self,
        function: Callable[..., Any],
        declared: Declaration | None = None,
        source: Source | None = None,
        stated: Sequence[Case] = (),
    ) -> None:
        """`stated` holds the RoPEs that the run names, as a model's."""
        self.function, self.source, self.stated = function, source or python_source(function), stated
        self._written, self._named = declared or declaration_of(function), named_in(function)
        self._setting, self._config = self._first_setting(stated), None
        if config := self._named.parameters.get("config"):
            self._config = ConfigMaker(config, innermost(entry_of(function)))
            self._setting = replace(self._setting, in_config=frozenset(self._config.names))
        self._names = self._named.parameters.keys() | self._setting.built
        self.fixed: Axes = {}
        if not self._names & FACTORS:
            self._setting = replace(self._setting, fixed=True)
            self.fixed = _only_rope(self._named.label, stated)
        self.kinds = {"functions", "modules"} if self.is_module else {"functions"}
        self.kinds |= {"configs"} if "config" in self._names else set()
        self.arrays = ARRAYS[self._written.arrays]()
        forms, spellings = self.possible_forms()
        self._bind(replace(forms[0], spellings=tuple(spellings[:1])))

    def _first_setting(self, stated: Sequence[Case]) -> Setting:
        return Setting(stated=stated)

    def _bind(self, form: Form) -> None:
        self.form, declared = form, self._written
        if form.order:
            declared = replace(declared, order=form.order)  # type: ignore[arg-type]
        # Unless it declares another, the pairing of a module, of tables or of a fixed RoPE is the model's.
        stated, usual = self.stated, (declared.pairing, declared.output_pairing) == ("half", None)
        follows_the_model = self.is_module or self.fixed or form.tables_only
        if stated and usual and follows_the_model and "interleaved" not in self._names:
            reads, writes = stated[0].pairing, stated[0].output_pairing
            declared = replace(declared, pairing=reads, output_pairing=None if writes == reads else writes)
        self.has_models_pairing = declared.pairing != self._written.pairing
        self._signatures, self._untested = variants_of(
            self._named, declared, replace(self._setting, form=form)
        )
        signatures = self._signatures.values()
        self.signature = next(iter(signatures))
        self.declared = self.signature.declared
        self.stages = list(dict.fromkeys(spec for signature in signatures for spec in signature.stages))
        self.always_stores = all("k_cache" in signature.names for signature in signatures)
        self.has_scalar_positions = any("offset" in s.names or "seq_len" in s.names for s in signatures)

    def possible_forms(self) -> tuple[Sequence[Form], Sequence[str]]:
        names, spellings = self._names, self._spellings()
        rotating = bool(names & {"x", "q", "qkv"})
        # Only by a call can a function of x that makes its own angles be told from one that returns them.
        if names & {*TABLES, "q", "k", "qkv", "out"} or (rotating and "inv_freq" in names):
            return [Form()], spellings
        orders = ("", "bhsd", "thd") if self._written.order == "bshd" else ("",)
        of_tables = [Form(tables_only=True, order=order) for order in orders]
        return [Form(), *of_tables] if rotating else of_tables, spellings

    def _spellings(self) -> Sequence[str]:
        return self._config.spellings if self._config else ALL_SPELLINGS[:1]

    def take_form(self, form: Form, placed: Profile) -> Profile:
        self._bind(form)
        return self.profile(placed)

    def begin(self, calls: Sequence[Case]) -> None:
        """A function has no life to begin."""

    def redeclared(self, declared: Declaration) -> Self:
        other = copy.copy(self)
        other._written = declared
        other._bind(self.form)
        return other

    def open(self, device: str | None) -> Profile:
        return self.profile(
            Profile(
                **self.arrays.placed(device),
                interpreted=holds_interpreted_kernel(self.source.globals),
            )
        )

    def profile(self, placed: Profile, backward_found: bool = False) -> Profile:
        """`placed`, with all that the function's names and declaration say."""
        (omitted, first), *others = (
            (omitted, self._variant(placed, signature, backward_found))
            for omitted, signature in self._signatures.items()
        )
        unknown = not backward_found and any(s.may_have_a_backward for s in self._signatures.values())
        differentiable = self.profile(placed, backward_found=True) if unknown else None
        declined = ["backward=False"] if self.declared.backward is False else []
        return replace(
            first,
            _function=FunctionProfile(omitted, dict(others), differentiable, declined, self.source, self),
        )

    def _variant(self, placed: Profile, signature: Signature, backward_found: bool) -> Profile:
        declared = signature.declared
        return replace(
            placed,
            **terms_of(declared),
            frequencies=signature.frequencies,
            axes={**signature.axes(backward_found), **self.fixed},
            assumes=declared.assumes,
            takes_k=signature.takes_k,
            untested=self._untested,
        )

    def why_unsupported(self, case: Case) -> str | None:
        if self.fixed and (case.positions == "negative" or context_length(case) > _reach(case)):
            return NotDeclared("its positions lie outside the model's context")
        if (self.is_module or self.form.tables_only) and not (case.batch and case.seq and case.heads):
            return NotDeclared("a model hands it no empty input")
        return self._signatures[case.omitted].why_unsupported(case)

    def prepare(self, job: Job) -> Launch:
        signature = self._signatures[job.case.omitted]
        spelling = SPELLINGS.get(job.case.arguments, self.form.spellings[0])
        call = Call(job, signature.declared, signature.names, spelling)
        return _Caller(self, signature, self._callee(call)).prepare(call)

    def _callee(self, call: Call) -> Callable[..., Any]:
        return self.function

    def arguments(self, call: Call, names: set[str]) -> dict[str, Any]:
        """All but q, k and their outputs, by our names."""
        values = {name: row.value(call) for name, row in PARAMETERS.items() if name in names and row.value}
        if self._config and "config" in names and (self._config.kind or self.is_module):
            values["config"] = self._config.built(self._config.arguments(call))
        return values

    def bound(self, callee: Callable[..., Any], arguments: dict[str, Any]) -> Callable[[], Any]:
        return self.arrays.bound(callee, self._named.theirs(arguments))


def entry_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """A torch module is called through a wrapper that names nothing."""
    return getattr(function, "forward", function)


def named_in(function: Callable[..., Any]) -> Named:
    label = getattr(function, "__name__", type(function).__name__)
    if inspect.ismethod(function) and inspect.isclass(function.__self__):
        label = f"{function.__self__.__name__}.{label}"
    return Named(label, inspect.signature(entry_of(function)).parameters.values())


def _only_rope(label: str, stated: Sequence[Case]) -> Axes:
    ropes = {tuple(getattr(rope, axis) for axis in ROPE_AXES) for rope in stated}
    if not ropes:
        raise UsageError(
            f"{label} is told no frequencies. If it has one fixed RoPE, state that with --model. "
            "Otherwise it must take cos and sin, or inv_freq, or base, or config, or be built from a base"
        )
    if len(ropes) > 1:
        raise UsageError(
            f"{label} has one fixed RoPE, and this run states {len(ropes)}. Give --model a config of its own "
            "part or layer type, or name a class that can be built for each"
        )
    return {axis: (value,) for axis, value in zip(ROPE_AXES, ropes.pop(), strict=True)}


def _reach(case: Case) -> int:
    """The context of the model that the case was made from."""
    if "max_position_embeddings" not in case.scaling_parameters:
        return 2**31
    config = rope_config(case)
    return longest_context(config["rope_parameters"], config["max_position_embeddings"])


class _Caller:
    """The job's rig holds it, so it must not hold the job."""

    def __init__(self, backend: FunctionBackend, signature: Signature, callee: Callable[..., Any]) -> None:
        self.declared, self._names, self._signature = signature.declared, signature.passed, signature
        self.arrays, self._backend = backend.arrays, backend
        self._bound = partial(backend.bound, callee)

    def prepare(self, call: Call) -> Launch:
        job = call.job
        case, self._operation = job.case, rig_of(job).operation
        if case.backward and "q_input" not in self._names:
            return self._backward(call)
        may_overwrite = self.declared.inplace == "may" and not case.inplace
        inputs = job.spare_inputs() if may_overwrite else [job.q, job.k]
        if case.context == "autograd":
            inputs = [_requiring_grad(x, case.inplace or may_overwrite) for x in inputs]
        elif case.context == "inference":
            inputs = [_as_made_in_inference(x) for x in inputs]
        outs = None if "out" not in self._names else inputs if case.inplace else [job.q_out, job.k_out]
        rig = rig_of(job)
        # A backward pass that is called by itself fills the weights' gradients, like any other output.
        filled = [getattr(job, name) for name in rig.operation.returned if name not in rig.inputs]

        def as_a_backends(_: Rig, results: object) -> object:
            found = self._restored(inputs, outs, results)
            return [*found, *filled] if filled and isinstance(found, list) else found

        rig.restored = as_a_backends
        if self._backend.form.tables_only:
            how = self._signature, self.arrays.tensor, self._backend.has_models_pairing
            rig.restored = partial(tables.applied, *how)
        return self._forward(call, inputs, outs)

    @own_code()
    def _forward(
        self, call: Call, inputs: _Tensors, outs: _Tensors | None, **leaves: torch.Tensor
    ) -> Callable[[], Any]:
        job = call.job
        order, settings = self.declared.order, self._backend.arguments(call, self._names) | leaves
        if self._backend.form.tables_only:
            return self._bound(settings | ({"x": ordered(inputs[0], order)} if "x" in self._names else {}))
        if "qkv" in self._names:
            batch, seq, heads, width = inputs[0].shape
            qkv = inputs[0].as_strided((batch, seq, heads + 2 * job.case.k_heads, width), inputs[0].stride())
            return self._bound(settings | {"qkv": ordered(qkv, order)})
        q, k = (ordered(x, order) for x in inputs)
        if "k" in self._names:
            return self._bound(settings | {"q": q, "k": k})
        if "q" in self._names:
            return self._bound(settings | {"q": q})
        calls = []
        for number, x in enumerate((q, k) if job.case.k_heads else (q,)):
            own: dict[str, Any] = {
                "x": x,
                **({"heads": inputs[number].shape[2]} if "heads" in settings else {}),
            }
            if outs is not None:
                # In place, `out` is the very object that `x` is.
                own["out"] = x if outs is inputs else ordered(outs[number], order)
            calls.append(self._bound(settings | own))
        return lambda: [one() for one in calls]

    def _restored(self, inputs: _Tensors, outs: _Tensors | None, results: Any) -> Any:
        """As a Backend would return them. The function may return anything; the harness judges that."""
        if outs is not None or "q_out" in self._names or ("qkv" in self._names and self._operation.in_place):
            return outs
        if "q" in self._names and "k" not in self._names:
            # Without its optional k, it may return q alone, or None in k's place.
            results = results[:1] if isinstance(results, tuple | list) else [results]
        if "k_cache" in self._names:
            # With an optional store, it may return k as it does without one.
            counts = (1,) if self._backend.always_stores else (1, 2)
            alone = results[0] if isinstance(results, tuple | list) and len(results) in counts else results
            return self._shaped(self.arrays.tensor(alone), "q")
        if not isinstance(results, tuple | list) or len(results) != (1 if self._skips_k(inputs) else 2):
            return results
        if results[0] is None:
            return None  # an in-place kernel need not return any
        shaped = [self._shaped(self.arrays.tensor(r), name) for r, name in zip(results, "qk", strict=False)]
        return [*shaped, *inputs[len(shaped) :]]

    def _skips_k(self, inputs: _Tensors) -> bool:
        return "k" not in self._names and not inputs[1].shape[2]

    def _shaped(self, result: object, name: str) -> object:
        if not isinstance(result, torch.Tensor) or result.layout != torch.strided or result.is_nested:
            return result
        shape = self._operation.results[name].shape
        if (found := list(result.shape)) != (due := shape_in(self.declared.order, shape)):
            raise WrongShape(f"returned {name} with shape {found}, not {due}")
        return restored(result, self.declared.order, shape)

    def _backward(self, call: Call) -> Launch:
        """The forward pass is preparation; the launch is autograd's backward pass."""
        job = call.job
        weights = [name.removesuffix("_grad") for name in rig_of(job).operation.returned[2:]]
        values = {name: getattr(job, name) for name in (*INPUTS, *weights)}
        # A kernel that works in place may overwrite the gradient too.
        incoming = job.spare_inputs() if self.declared.inplace else [job.q, job.k]
        graphs = [self._graph(call, values, names) for names in trained_together(job.case.context, weights)]
        source = self._backend.source
        if self.declared.backward is None and not any(graph.holds_own_backward(source) for graph in graphs):
            raise NoOwnBackward("its result's graph holds no hand-written backward pass on this case")
        needs_copies = self.declared.inplace and len(graphs) > 1

        def backward() -> _Tensors:
            found: dict[str, torch.Tensor | None] = {}
            for graph in graphs:
                found |= graph.gradients([x.clone() for x in incoming] if needs_copies else incoming)
            return [torch.zeros_like(x) if (g := found[name]) is None else g for name, x in values.items()]

        return backward

    def _graph(self, call: Call, values: dict[str, torch.Tensor], trained: Sequence[str]) -> Graph:
        leaves = {name: x.detach().requires_grad_(name in trained) for name, x in values.items()}
        # A leaf cannot be overwritten.
        inputs = [leaves[name].clone() if self.declared.inplace else leaves[name] for name in INPUTS]
        outs = [torch.empty_like(x) for x in inputs] if "out" in self._names else None
        forward = self._forward(call, inputs, outs, **{n: x for n, x in leaves.items() if n not in INPUTS})
        return Graph(
            {name: leaves[name] for name in trained}, self._restored(inputs, outs, forward()) or inputs
        )


def _as_made_in_inference(x: torch.Tensor) -> torch.Tensor:
    """The same memory, as a model's layer would hand it on under inference mode: with no version counter."""
    with torch.inference_mode():
        return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _requiring_grad(x: torch.Tensor, overwritten: bool) -> torch.Tensor:
    """The same memory. Autograd lets no leaf be overwritten, so then it is made the result of a copy."""
    return x.detach().copy_(x.clone().requires_grad_()) if overwritten else x.detach().requires_grad_()
