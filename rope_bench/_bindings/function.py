"""The function form of a kernel, built on the Backend protocol."""

from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import torch

from rope_bench._bindings.declaration import Declaration, declaration_of, innermost
from rope_bench._bindings.job import Job
from rope_bench._bindings.parameters import PARAMETERS, Call, ordered
from rope_bench._bindings.protocol import Profile
from rope_bench._bindings.signature import Signature
from rope_bench._cases.case import Case
from rope_bench._devices.blame import own_code
from rope_bench._devices.choosing import torch_device
from rope_bench._devices.runtime import Launch
from rope_bench._errors import NoGradient
from rope_bench._interpreter import holds_interpreted_kernel


class FunctionBackend:
    """Calls a function with the arguments that it names."""

    def __init__(self, function: Callable[..., Any], declared: Declaration | None = None) -> None:
        self.function = function
        self.declared = declared or declaration_of(function)
        self.signature = Signature(function, self.declared)
        self._names = self.signature.names
        # From arguments to a call without any. A compiled function converts them here, outside the clock.
        self._bind = getattr(function, "_rope_bench_bind", partial(partial, function))
        self._ordered = partial(ordered, declared=self.declared)

    def open(self, device: str | None) -> Profile:
        return Profile(
            tensors=torch_device(device),
            arithmetic=self.declared.arithmetic,
            angles=self.declared.angles,
            frequencies=self.signature.frequencies,
            axes=self.signature.axes(),
            accepts=self.signature.accepts(),
            takes_k="k" in self._names,
            untested=self.signature.untested,
            interpreted=holds_interpreted_kernel(_globals_in_reach(innermost(self.function))),
        )

    def why_unsupported(self, case: Case) -> str | None:
        return self.signature.why_unsupported(case)

    def prepare(self, job: Job) -> Launch:
        with own_code():
            given = Call(job, self.declared, self._names)
            call = partial(
                self._bind, **{n: make(given) for n, make in PARAMETERS.items() if n in self._names}
            )
        if job.case.backward:
            return self._backward(job, call)
        inputs = [job.q, job.k]
        if job.case.context == "autograd":
            inputs = [_requiring_grad(x, job.case.inplace) for x in inputs]
        if "out" not in self._names:
            return self._forward(call, inputs, None)
        return self._forward(call, inputs, inputs if job.case.inplace else [job.q_out, job.k_out])

    def _forward(
        self, call: Callable[..., Any], inputs: Sequence[torch.Tensor], outs: Sequence[torch.Tensor] | None
    ) -> Launch:
        """Anything may come back from the function; the harness judges its form."""
        q, k = (self._ordered(tensor) for tensor in inputs)
        if "k" in self._names:
            return lambda both=call(q=q, k=k): self._restored(both(), inputs)  # type: ignore[misc]
        used = (q, k) if inputs[1].shape[2] else (q,)
        if outs is None:
            each = [call(x=x) for x in used]
            return lambda: self._restored([one() for one in each] + [k] * (2 - len(used)), inputs)
        # In place, `out` is the very object that `x` is.
        pairs = [(x, x if o is i else self._ordered(o)) for x, i, o in zip(used, inputs, outs, strict=False)]

        each = [call(x=x, out=out) for x, out in pairs]

        def fill() -> Sequence[torch.Tensor]:
            for one in each:
                one()
            return outs

        return fill

    def _restored(self, results: Any, inputs: Sequence[torch.Tensor]) -> Any:
        """Results in [batch, seq, heads, head_dim] order. An in-place kernel need not return any."""
        if not isinstance(results, tuple | list) or len(results) != len(inputs):
            return results
        if results[0] is None:
            return None
        return results if self.declared.order == "bshd" else [self._ordered(result) for result in results]

    def _backward(self, job: Job, call: Callable[..., Any]) -> Launch:
        """The forward pass is preparation; the launch is autograd's backward pass."""
        count = 2 if "k" in self._names or job.case.k_heads else 1
        leaves = [torch.ones_like(gradient).requires_grad_() for gradient in (job.q, job.k)]
        gradients = [job.q, job.k]
        inputs = leaves
        if self.declared.inplace:
            # A leaf cannot be overwritten, and such a kernel may overwrite the gradient too.
            inputs, gradients = [leaf.clone() for leaf in leaves], job.spare_inputs()
        outs = [torch.empty_like(x) for x in inputs] if "out" in self._names else None
        results = self._forward(call, inputs, outs)() or inputs

        def backward() -> Sequence[torch.Tensor]:
            used = [number for number in range(count) if gradients[number].numel()]
            if not used:
                return gradients
            if not all(results[number].requires_grad for number in used):
                raise NoGradient
            found = torch.autograd.grad(
                [results[number] for number in used],
                [leaves[number] for number in used],
                [gradients[number] for number in used],
                retain_graph=True,
                allow_unused=True,
            )
            if any(gradient is None for gradient in found):
                raise NoGradient
            return [dict(zip(used, found, strict=True)).get(n, gradients[n]) for n in range(2)]

        return backward


def _requiring_grad(x: torch.Tensor, overwritten: bool) -> torch.Tensor:
    """The same memory. Autograd lets no leaf be overwritten, so then it is made the result of a copy."""
    return x.detach().copy_(x.clone().requires_grad_()) if overwritten else x.detach().requires_grad_()


def _globals_in_reach(function: object) -> dict[str, object]:
    """Those that it names, and that the functions and classes of its module which it names do in turn."""
    namespace, found = getattr(function, "__globals__", {}), dict[str, object]()
    waiting = [function]
    while waiting:
        match item := waiting.pop():
            case CodeType():
                new = {
                    name: namespace[name] for name in item.co_names if name in namespace and name not in found
                }
                found |= new
                waiting += [*new.values(), *item.co_consts]
            case FunctionType() if item.__globals__ is namespace:
                waiting.append(item.__code__)
            case type() if item.__module__ == namespace.get("__name__"):
                waiting += [
                    getattr(member, "__func__", member)
                    for member in vars(item).values()
                    if member is not item
                ]
    return found
