"""Sees the q and k that each attention receives, and makes them the same for every token until they rotate.

The outputs of an attention module's projections and norms are replaced by fixed vectors. So nothing before
them matters: not the weights, nor layers that mix tokens, nor rounding that builds up with depth.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

TRACED_TOKENS = 11  # a length that few other axes have, so that it marks the axis of the tokens
_WIDEST_TOKEN = 2**17


class Traced(NamedTuple):
    """A tensor that an attention module made on its way to attention."""

    first_token: Tensor  # flat
    varies: bool  # from token to token


@dataclass(frozen=True)
class Received:
    module: str
    earlier_calls: int  # of attention by this module, in this run
    q: Tensor  # [batch, seq, heads, head_dim]
    k: Tensor
    softmax_scale: float | None
    trace: list[Traced]
    vectors: dict[str, Tensor]  # what the module's own projections and norms give, by their names


class Tap(TorchFunctionMode):
    """Leaves its hooks and parameters on the model, so use it within `borrowed`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.late_norms: set[nn.Module] = set()  # those that come after the rotation
        self._names = {module: name for name, module in model.named_modules()}
        self._running: list[nn.Module] = []
        self._fixed: set[nn.Module] = set()
        self._vectors: dict[tuple[str, str, int], Tensor] = {}
        self._given: dict[nn.Module, Tensor] = {}
        self._generator = torch.Generator().manual_seed(0)
        self._calls: Counter[nn.Module] = Counter()
        self._receive: Callable[[Received], None] = print
        self._trace: list[Traced] | None = None
        self._in_attention = False
        self._last_q: Tensor | None = None
        for module in self._names:
            if module is model or (any(module.children()) and not isinstance(module, torch.jit.ScriptModule)):
                module.register_forward_pre_hook(self._enter)
                module.register_forward_hook(self._leave)

    def run(
        self, call: Callable[[], object], receive: Callable[[Received], None], trace: bool = False
    ) -> None:
        """A run with `trace` must have one row of TRACED_TOKENS tokens."""
        self._running, self._calls, self._receive = [], Counter(), receive
        self._trace = [] if trace else None
        with torch.compiler.set_stance("force_eager"), self._around_interface(), self:
            call()

    def fix(self, attention: nn.Module, widths: set[int], *, skip_late_norms: bool) -> None:
        """From now on, this module rotates the same q and k for every token."""
        if attention in self._fixed:
            return
        self._fixed.add(attention)
        attention.register_forward_pre_hook(self._fix_input, with_kwargs=True)
        for module in attention.modules():
            if _is_projection(module):
                module.register_forward_hook(self._fix_output)
            elif re.search(r"Norm(For\w+)?$", type(module).__name__):
                module.register_forward_hook(partial(self._fix_norm, skip_late_norms))
        # A weight for each channel may be applied after the rotation, with no module of its own.
        for name, weight in list(attention.named_parameters(recurse=False)):
            if weight.numel() in widths and weight.is_floating_point():
                setattr(attention, name, nn.Parameter(torch.ones_like(weight), requires_grad=False))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            with self._attending(*_q_and_k(args, kwargs), kwargs.get("scale")):
                return func(*args, **kwargs)
        if func is Tensor.__getitem__:
            _refuse_rows_past_the_end(*args)
        result = func(*args, **kwargs)
        if self._trace is not None and not self._in_attention and self._fixed.intersection(self._running):
            for tensor in result if isinstance(result, tuple | list) else [result]:
                if isinstance(tensor, Tensor) and (traced := _traced(tensor)):
                    self._trace.append(traced)
        return result

    @contextmanager
    def _around_interface(self) -> Iterator[None]:
        with ExitStack() as stack:
            interface = getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None)
            if choose := getattr(interface, "get_interface", None):

                def get_interface(*args: Any, **kwargs: Any) -> Callable[..., Any]:
                    return partial(self._attend, choose(*args, **kwargs))

                stack.enter_context(mock.patch.object(interface, "get_interface", get_interface))
            yield

    def _attend(self, attend: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if module not in self._names:  # another thread's model
            return attend(module, *args, **kwargs)
        with self._attending(*_q_and_k(args, kwargs), kwargs.get("scaling")):
            return attend(module, *args, **kwargs)

    @contextmanager
    def _attending(self, q: Tensor, k: Tensor, softmax_scale: float | None) -> Iterator[None]:
        # The interface may call sdpa in turn, and differential attention attends twice with one q.
        is_new = not self._in_attention and q is not self._last_q
        was_inside, self._in_attention, self._last_q = self._in_attention, True, q
        try:
            if is_new:
                self._report(q, k, softmax_scale)
            yield
        finally:
            self._in_attention = was_inside

    def _report(self, q: Tensor, k: Tensor, softmax_scale: float | None) -> None:
        owners = (module for module in reversed(self._running) if any(map(_is_projection, module.modules())))
        owner = next(owners, self._running[-1])
        if q.ndim != 4 or k.ndim != 4:
            raise ValueError(f"attention got q of shape {list(q.shape)}, not [batch, heads, seq, head_dim]")
        trace = self._trace or []
        self._receive(
            Received(
                self._names[owner],
                self._calls[owner],
                q.transpose(1, 2),
                k.transpose(1, 2),
                softmax_scale,
                trace,
                {name: self._given[own] for name, own in owner.named_children() if own in self._given},
            )
        )
        self._calls[owner] += 1
        if self._trace is not None:
            self._trace = []

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._running.append(module)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._running.pop()

    def _fix_input(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """For projections that are no modules, such as a mixture of experts."""
        if "hidden_states" in kwargs:
            return args, kwargs | {"hidden_states": self._like(kwargs["hidden_states"], module, "input")}
        return (*(self._like(first, module, "input") for first in args[:1]), *args[1:]), kwargs

    def _fix_output(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(module, nn.Conv1d):
            return self._like(output.mT, module, "output").mT.contiguous()
        return self._like(output, module, "output")

    def _fix_norm(self, skip_if_late: bool, module: nn.Module, args: Any, output: Any) -> Any:
        if not args or not isinstance(output, Tensor) or output.shape != args[0].shape:
            return output
        if self._trace is not None and (traced := _traced(args[0])) and traced.varies:
            self.late_norms.add(module)
        if module in self.late_norms:
            return args[0].to(output.dtype) if skip_if_late else output
        if is_fixed(args[0]):  # a vector of the norm's own would make all heads alike
            return args[0].to(output.dtype, copy=True, memory_format=torch.contiguous_format)
        return self._like(output, module, "output")

    def _like(self, tensor: Any, module: nn.Module, side: str) -> Any:
        """This module's own vector along the last axis. It has no small element, and any format holds it."""
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.ndim < 2:
            return tensor
        # Its namesakes in other layers share it, so that right layers give equal recordings.
        key = (re.sub(r"\.\d+\b", "", self._names[module], count=1), side, tensor.shape[-1])
        if key not in self._vectors:
            size, sign = torch.rand(2, tensor.shape[-1], generator=self._generator, device="cpu")
            self._vectors[key] = (32 + 96 * size).floor() / 64 * torch.where(sign < 0.5, -1, 1)
        self._given[module] = self._vectors[key]
        return self._vectors[key].to(tensor).expand(tensor.shape).clone(memory_format=torch.contiguous_format)


def is_fixed(values: Tensor) -> bool:
    """Whether these are elements of the fixed vectors, which no arithmetic has touched."""
    steps = values.double().abs() * 64
    return bool(((steps == steps.round()) & (steps >= 32) & (steps < 128)).all())


def _is_projection(module: nn.Module) -> bool:
    """Quantised and adapted linear layers are of other classes, but keep this attribute."""
    return hasattr(module, "in_features") or type(module).__name__.lower() == "conv1d"


def _q_and_k(args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    given = [*args, *(kwargs[name] for name in ("query", "key") if name in kwargs)]
    return given[0], given[1]


def _traced(tensor: Tensor) -> Traced | None:
    if not tensor.is_floating_point() or tensor.is_meta or tensor.numel() > TRACED_TOKENS * _WIDEST_TOKEN:
        return None
    axes = [axis for axis, size in enumerate(tensor.shape) if size == TRACED_TOKENS]
    if not axes or not tensor.numel():
        return None
    values = tensor.detach().to("cpu", torch.float64, copy=True)
    for axis in axes:
        first = values.narrow(axis, 0, 1)
        if (values - first).abs().max() <= 1e-5 * first.abs().max():
            return Traced(first.flatten().clone(), varies=False)
    return Traced(values.select(axes[-1], 0).flatten().clone(), varies=True)


def _refuse_rows_past_the_end(table: Tensor, index: Any) -> None:
    """A far position may be past a model's table. On a GPU, reading there would lose the device."""
    is_rows = isinstance(index, Tensor) and index.dtype == torch.int64 and index.numel() and table.ndim
    if is_rows and (last := int(index.max())) >= len(table):
        raise IndexError(f"row {last:,} was asked of a table of {len(table):,} rows")
