"""Finds out whether a call is a rotation or a norm, and which, by trying its function on random input."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import CellType
from typing import Any

import torch
from torch import Tensor, nn

from rope_backends._patching.pending import Norm
from rope_backends._patching.rotation import Rotation, Tables, flattened, form_of

_BATCH, _SEQ, _HEADS = 2, 5, 3
_PAIRINGS = ("half", "adjacent")
_TOLERANCE = 1e-4  # of a row's peak, in float32
_CONSTANTS = (type(None), bool, int, float, str)


class NotRecognised(Exception):
    """It looks like a rotation, but our kernels do not compute it."""


@dataclass(frozen=True)
class Call:
    """A call that looks like a rotation: it returns its first tensors' shapes, and takes tables."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    rotated: tuple[int, ...]  # places among the flattened arguments
    tables: tuple[int, ...]

    @classmethod
    def of(cls, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> "Call | None":
        results, leaves = (
            result if type(result) is tuple and len(result) == 2 else [result],
            flattened(args, kwargs),
        )
        places = tuple(place for place, x in enumerate(leaves) if isinstance(x, Tensor))
        rotated, tables = places[: len(results)], places[len(results) :]
        if len(tables) not in (1, 2) or not all(isinstance(x, (Tensor, *_CONSTANTS)) for x in leaves):
            return None
        for x, y in zip((leaves[place] for place in rotated), results, strict=True):
            if not (isinstance(y, Tensor) and x.is_floating_point() and x.dim() == 4 and x.shape == y.shape):
                return None
        first, last = leaves[tables[0]], leaves[tables[-1]]
        is_table = first.is_complex() if first is last else first.is_floating_point()
        if not (is_table and first.shape == last.shape and first.dim() in (2, 3, 4)):
            return None
        return cls(function, args, kwargs, rotated, tables)

    @property
    def leaves(self) -> list[Any]:
        return flattened(self.args, self.kwargs)

    def results(self, leaves: Sequence[Any]) -> list[Tensor]:
        """Of the same call with other arguments."""
        rest = iter(leaves)

        def like(old: Any) -> Any:
            return type(old)(next(rest) for _ in old) if isinstance(old, tuple | list) else next(rest)

        args = [like(x) for x in self.args]
        found = self.function(*args, **{name: like(x) for name, x in self.kwargs.items()})
        return list(found) if len(self.rotated) == 2 else [found]


class Recogniser:
    def __init__(self, kernel: str | None) -> None:
        self._kernel, self._known = kernel, dict[object, list[Rotation]]()

    def rotation(self, calls: Sequence[Call], is_inner: bool) -> Rotation:
        """What each of these calls computes, with the tables that the model gave it.

        A function that `is_inner` is a new object in each forward pass, but always has the same code.
        """
        call, leaves = calls[0], calls[0].leaves
        name, held = getattr(call.function, "__name__", "its function"), _held_by(call.function)
        if (is_inner and held) or _has_state(call.function, set()):
            raise NotRecognised(f"{name} depends on more than its arguments")
        shapes = tuple(x.shape for x in leaves if isinstance(x, Tensor))
        key = (call.function.__code__ if is_inner else call.function, form_of(leaves, call.kwargs), shapes)
        if key not in self._known:
            self._known[key] = list(_rotations(call, None if is_inner else call.function))
        if not self._known[key]:
            raise NotRecognised(f"{name} is no rotation that our kernels compute")
        for rotation in self._known[key]:
            if all(_repeats_as_it_should(rotation.tables, each.leaves) for each in calls):
                return replace(rotation, kernel=self._kernel)
        raise NotRecognised(f"the tables of {name} turn the two channels of a pair by different angles")

    def norm(self, module: nn.Module, shape: torch.Size, device: torch.device) -> Norm | None:
        """None unless the module is an RMSNorm over the last axis."""
        weights, width = dict(module.named_parameters()), shape[-1]
        if len(weights) > 1 or module.state_dict().keys() != weights.keys():
            return None
        if any(weight.shape != (width,) for weight in weights.values()):
            return None
        x = _random((*(_BATCH, _HEADS, _SEQ, 1, 1)[: len(shape) - 1], width), device)
        given = {name: torch.randn(width, device=device, dtype=torch.float32) for name in weights}
        epsilons = [name for name, value in vars(module).items() if type(value) is float and value >= 0]

        def theirs(x: Tensor, *weight: Tensor) -> list[Tensor]:
            return [torch.func.functional_call(module, dict(zip(weights, weight, strict=True)), x)]

        for name, offset in itertools.product(epsilons, (0.0, 1.0) if weights else (0.0,)):

            def ours(
                x: Tensor, *weight: Tensor, eps: float = vars(module)[name], offset: float = offset
            ) -> Any:
                return [nn.functional.rms_norm(x, (width,), weight[0] + offset if weight else None, eps)]

            if _agree(theirs, ours, [x, *given.values()], gradients=True):
                kind, weight_name = type(module), next(iter(weights), None)
                return Norm(kind, kind.forward, width, name, weight_name, offset, self._kernel)
        return None


def _held_by(function: Any) -> list[Any]:
    """Its defaults and free variables."""
    if not inspect.isfunction(function):
        return []
    free = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *free]


def _has_state(value: Any, seen: set[int]) -> bool:
    """Whether it reaches a tensor. One that changes nothing today may be trained or loaded later."""
    if id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, nn.Module):
        return any(True for _ in itertools.chain(value.parameters(), value.buffers()))
    return isinstance(value, Tensor) or any(_has_state(held, seen) for held in _held_by(value))


def _rotations(call: Call, function: Any) -> Iterator[Rotation]:
    leaves = call.leaves
    head_dim, table = leaves[call.rotated[0]].shape[3], leaves[call.tables[0]]
    widths = {"halves": table.shape[-1] / 2, "twins": table.shape[-1] / 2, "pairs": table.shape[-1]}
    form = form_of(leaves, call.kwargs)
    for heads_first, places, (columns, pairs) in itertools.product(
        (True, False), dict.fromkeys((call.tables, call.tables[::-1])), widths.items()
    ):
        tables = Tables(places, table.dim(), int(pairs), columns)
        views = (
            tables.taken_from(leaves, heads_first) if pairs % 1 == 0 and 0 < 2 * pairs <= head_dim else None
        )
        if views is None or views[0].shape[1:3] != (leaves[call.rotated[0]].shape[1 + heads_first], 1):
            continue
        plainest = Rotation(
            function,
            form,
            call.rotated,
            tables,
            head_dim,
            heads_first,
            "half",
            "half",
            0,
            False,
            False,
            "torch",
        )
        if found := _Probe(call, plainest).matching():
            yield found


class _Probe:
    """Random arguments for a call, in the layout that a guess gives them."""

    def __init__(self, call: Call, guess: Rotation) -> None:
        self._call, self._guess, leaves = call, guess, call.leaves
        device, tables = leaves[call.rotated[0]].device, guess.tables
        heads = [leaves[place].shape[2 - guess.heads_first] for place in call.rotated]
        counts = [_HEADS if count == heads[0] else 1 for count in heads]
        self._inputs = [self._laid_out(_random((_BATCH, _SEQ, n, guess.head_dim), device)) for n in counts]
        shape = {2: (_SEQ,), 3: (_BATCH, _SEQ), 4: (_BATCH, _SEQ, 1)}[tables.axes]
        factors = list(torch.randn(2, *shape, tables.pairs, device=device, dtype=torch.float32))
        factors = [self._laid_out(_repeated(each, tables.columns)) for each in factors]
        self._tables = factors if len(tables.places) == 2 else [torch.complex(*factors)]

    def _laid_out(self, x: Tensor) -> Tensor:
        return x.transpose(1, 2) if self._guess.heads_first and x.dim() == 4 else x

    def _leaves(self, inputs: Sequence[Tensor], tables: Sequence[Tensor]) -> list[Any]:
        places = *self._guess.places, *self._guess.tables.places
        given = dict(zip(places, (*inputs, *tables), strict=True))
        return [given.get(place, old) for place, old in enumerate(self._call.leaves)]

    def _theirs(self, *inputs: Tensor) -> list[Tensor]:
        return self._call.results(self._leaves(inputs, self._tables))

    def matching(self) -> Rotation | None:
        room = self._guess.head_dim - 2 * self._guess.tables.pairs
        for conjugate, start, read, written in itertools.product(
            (False, True), {0, room}, _PAIRINGS, _PAIRINGS
        ):
            guess = replace(
                self._guess, pairing=read, output_pairing=written, rotary_start=start, conjugate=conjugate
            )

            def ours(*inputs: Tensor, guess: Rotation = guess) -> Any:
                return guess.of_leaves(self._leaves(inputs, self._tables))

            if all(_agree(self._theirs, ours, self._inputs, gradients) for gradients in (False, True)):
                return replace(guess, keeps_dtype=self._keeps_dtype())
        return None

    def _keeps_dtype(self) -> bool:
        with contextlib.suppress(RuntimeError):
            results = self._call.results(self._leaves([x.bfloat16() for x in self._inputs], self._tables))
            return all(result.dtype == torch.bfloat16 for result in results)
        return False


def _repeated(factors: Tensor, columns: str) -> Tensor:
    if columns == "pairs":
        return factors
    return torch.cat([factors, factors], -1) if columns == "halves" else factors.repeat_interleave(2, -1)


def _repeats_as_it_should(tables: Tables, leaves: Sequence[Any]) -> bool:
    """Our kernels read one column for each pair, where the model's function may read two."""
    if tables.columns == "pairs":
        return True
    own = slice(tables.pairs) if tables.columns == "halves" else slice(None, None, 2)
    return all(torch.equal(leaves[n], _repeated(leaves[n][..., own], tables.columns)) for n in tables.places)


def _random(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Rows of all sizes: small ones show eps, and large ones a clamp."""
    x = torch.randn(shape, device=device, dtype=torch.float32)
    sizes = torch.logspace(-4, 3, x[..., 0].numel(), device=device, dtype=torch.float32)
    return x * sizes.view(*shape[:-1], 1)


def _agree(
    theirs: Callable[..., list[Tensor]], ours: Callable[..., Any], inputs: Sequence[Tensor], gradients: bool
) -> bool:
    """Whether they give the same results, and perhaps gradients, and theirs leaves its inputs alone."""
    try:
        due = _outcome(theirs, inputs, gradients)
    except Exception:  # a wrong guess gives the model's function arguments that it may not take
        return False
    return all(
        a.shape == b.shape and bool(((a - b).abs() <= _TOLERANCE * b.abs().amax(-1, keepdim=True)).all())
        for a, b in zip(due, _outcome(ours, inputs, gradients), strict=True)
    )


def _outcome(function: Callable[..., Any], inputs: Sequence[Tensor], gradients: bool) -> list[Tensor]:
    leaves = [x.clone().requires_grad_(gradients) for x in inputs]
    results = function(*leaves)
    if not gradients:
        return [*results, *leaves]
    incoming = [torch.arange(y.numel(), device=y.device).view(y.shape).to(y).sin() for y in results]
    return [*results, *torch.autograd.grad(results, leaves, incoming)]
