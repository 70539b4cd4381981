"""A module as a model uses it: built for its RoPE, perhaps cast, and then called."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any, Self

import torch

from rope_bench._bindings.configs import long_enough
from rope_bench._bindings.construction import Constructor, refusing
from rope_bench._bindings.declaration import Declaration
from rope_bench._bindings.function import FunctionBackend, named_in
from rope_bench._bindings.job import Job, Rig, rig_of
from rope_bench._bindings.parameters import FACTORS, Call, length_for
from rope_bench._bindings.protocol import Form
from rope_bench._bindings.signature import Setting
from rope_bench._cases.case import Case
from rope_bench._cases.resolve import vary
from rope_bench._cases.scaling import context_length, rope_config
from rope_bench._errors import NotDeclared, UsageError
from rope_bench._operands.memory import Guarding
from rope_bench._stages.operation import Operation


class _ModuleBackend(FunctionBackend):
    """Each case has instances of its own, so that it fails alone if it fails at all."""

    is_module = True
    _method = ""  # the one to call, if not the instance itself

    def _first_setting(self, stated: Sequence[Case]) -> Setting:
        self.begin(())
        return Setting(stated=stated, module=True, castable=True)

    def begin(self, calls: Sequence[Case]) -> None:
        self._instances: dict[str, Any] = {}
        self._length = max(map(length_for, calls), default=0)

    def redeclared(self, declared: Declaration) -> Self:
        (other := super().redeclared(declared)).begin(())
        return other

    def why_unsupported(self, case: Case) -> str | None:
        # As in transformers, a module may keep a stretched table until a sequence fits the plain one.
        stretched = case.scaling == "dynamic" and case.calls in ("longer", "other-positions")
        if stretched and context_length(case) >= rope_config(case)["max_position_embeddings"]:
            return NotDeclared("under dynamic scaling, a module may keep the table of a longer call")
        return super().why_unsupported(case)

    def _callee(self, call: Call) -> Callable[..., Any]:
        instance = self._instance(call._replace(length=max(self._length, length_for(call.job.case))))
        callee: Callable[..., Any] = getattr(instance, self._method) if self._method else instance
        return callee

    def _instance(self, call: Call) -> Any:
        raise NotImplementedError

    def _kept(self, call: Call, arguments: object, make: Callable[[], Any]) -> Any:
        q = call.job.q
        cast = q.dtype if call.job.case.arguments == "cast" else None
        default = q.dtype if call.job.case.arguments == "default-dtype" else torch.get_default_dtype()
        if (key := repr((arguments, cast, default))) not in self._instances:
            # A model is built before any autocast begins.
            with torch.autocast(q.device.type, enabled=False), _default_dtype(default):
                instance = self._instances[key] = make()
            if isinstance(instance, torch.nn.Module):
                instance.to(q.device)
                if cast:
                    instance.to(cast)
        return self._instances[key]


class ClassBackend(_ModuleBackend):
    def __init__(self, kind: type, method: str, declared: Declaration, stated: Sequence[Case]) -> None:
        self._kind, self._method, self._constructor = kind, method, Constructor(kind)
        super().__init__(_entry(kind, method), declared, stated=stated)

    def _first_setting(self, stated: Sequence[Case]) -> Setting:
        # Whether it names one or not, it may build a table as long as its positions reach.
        built = frozenset({*self._constructor.names, "max_length"})
        castable = issubclass(self._kind, torch.nn.Module)
        return replace(super()._first_setting(stated), built=built, castable=castable)

    def _spellings(self) -> Sequence[str]:
        return self._constructor.spellings if "config" in self._setting.built else super()._spellings()

    def _bind(self, form: Form) -> None:
        super()._bind(form)
        self._untested = [*self._constructor.untested, *self._untested]

    def why_unsupported(self, case: Case) -> str | None:
        if "config" in self._setting.built and not long_enough(case, length_for(case)):
            return NotDeclared("its positions lie past the length in its config")
        return super().why_unsupported(case)

    def _instance(self, call: Call) -> Any:
        instance, case = self._built(call), call.job.case
        # The earlier calls have built one before it. Another comes after it, as in a model with two bases.
        if case.calls == "other-base" and (other := vary(case, base=case.base * 7)):
            device = rig_of(call.job).operation.kernel_device
            self._built(call._replace(job=Job(Rig(Operation(other, device), Guarding()))))
        return instance

    def _built(self, call: Call) -> Any:
        arguments = self._constructor.arguments(call)
        is_second = call.job.case.calls == "same-config"
        return self._kept(call, arguments, lambda: self._constructor.built(arguments, is_second))


class InstanceBackend(_ModuleBackend):
    """Cases get copies, so that a cast leaves the caller's own as it was."""

    def __init__(
        self, function: Callable[..., Any], declared: Declaration | None, stated: Sequence[Case]
    ) -> None:
        self._module = getattr(function, "__self__", function)
        self._method = function.__name__ if inspect.ismethod(function) else ""
        super().__init__(function, declared, stated=stated)

    def _instance(self, call: Call) -> Any:
        return self._kept(call, (), self._copy)

    def _copy(self) -> Any:
        with refusing(type(self._module)):
            return copy.deepcopy(self._module)


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """The loaders of transformers and vLLM build a model under its own."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def is_fixed_module(target: Callable[..., Any]) -> bool:
    """Whether it is a torch module, or a method of one, that keeps its factors to itself."""
    if not isinstance(getattr(target, "__self__", target), torch.nn.Module):
        return False
    return not named_in(target).parameters.keys() & FACTORS


def _entry(kind: type, method: str) -> Callable[..., Any]:
    """With its `self` taken, so that it has the parameters of a call."""
    inherited = vars(torch.nn.Module)
    own = [
        n
        for n in dir(kind)
        if inspect.isroutine(found := getattr(kind, n, None)) and found is not inherited.get(n)
    ]
    name = method or next((name for name in ("forward", "__call__") if name in own), "")
    if name not in own:
        public = ", ".join(name for name in own if name[0] != "_") or "none"
        raise UsageError(
            f"{kind.__name__} has no method {method or 'forward'}. Name one, as in {kind.__name__}.METHOD; "
            f"it has {public}"
        )
    entry: Callable[..., Any] = getattr(kind, name)
    has_self = not isinstance(inspect.getattr_static(kind, name), staticmethod | classmethod)
    return MethodType(entry, kind) if has_self else entry
