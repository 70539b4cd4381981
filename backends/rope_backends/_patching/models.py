"""`patch`, `unpatch` and `patched_layers`."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from rope_backends._patching.classes import (
    description_of,
    method_name,
    own_class,
    set_class,
    subclass,
    worker_of,
)
from rope_backends._patching.examples import forward_passes, own_random_numbers
from rope_backends._patching.pending import Norm
from rope_backends._patching.recognition import Call, NotRecognised, Recogniser
from rope_backends._patching.rewriting import Place, calls_in
from rope_backends._patching.rotation import Rotation
from rope_backends._patching.trial import Differs, Trial, check_outputs
from rope_backends._portable import KERNELS, load
from rope_bench import Unavailable

_Model = TypeVar("_Model", bound=nn.Module)
_Passes: TypeAlias = Sequence[Callable[[], list[Tensor]]]
# A class, and what takes the place of some calls in its method. Layers with one plan share a subclass.
_Plan: TypeAlias = tuple[type, tuple[tuple[Place, Norm | Rotation], ...]]


def patch(model: _Model, example: Mapping[str, Any] | None = None, *, kernel: str | None = None) -> _Model:
    """Make this instance rotate with our kernels, with its QK norm fused where it has one, and return it.

    It runs a few small forward passes, on the keyword arguments in `example` or else on made-up input. If it
    finds no rotation that it can take, or the result would differ, it raises ValueError and changes nothing.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"patch takes a torch module, such as a pipeline's transformer, not {type(model).__name__}"
        )
    device = next((x.device for x in model.parameters() if not x.is_meta), torch.device("cpu"))
    if kernel is not None and kernel not in KERNELS:
        raise ValueError(f"kernel must be one of {', '.join(KERNELS)}, or None for the best")
    if kernel is not None:
        try:
            load(kernel, device)
        except Unavailable as reason:
            raise ValueError(f"the {kernel} kernel does not run on {device} here: {reason}") from None
    try:
        with torch.inference_mode(False), own_random_numbers(model):
            passes = forward_passes(model, example)
            plans, outputs = _watched(model, passes, Recogniser(kernel))
            plans = _tried(plans, passes, outputs, device)
    except (ValueError, NotRecognised, Differs) as error:
        raise ValueError(f"{type(model).__name__} was not patched: {error}") from error
    unpatch(model)
    for module, plan in plans.items():
        set_class(module, _patched_class(plan, getattr(plan[0], method_name(plan[0]))))
    return model


def unpatch(model: _Model) -> _Model:
    """Undo `patch`, and return the model."""
    for module in list(model.modules()):
        if description_of(module):
            set_class(module, own_class(worker_of(module)))
    return model


def patched_layers(model: nn.Module) -> dict[str, str]:
    """The name of each patched module, and what our kernel does for it."""
    return {name: text for name, module in model.named_modules() if (text := description_of(module))}


@cache
def _patched_class(plan: _Plan, method: object) -> type:
    """`method` is only a key, as a class with a new one needs a new subclass."""
    kind, hooks = plan
    rotation = next(hook for _, hook in hooks if isinstance(hook, Rotation))
    norms = {place: hook.width for place, hook in hooks if isinstance(hook, Norm)}
    text = (
        f"rotation of {2 * rotation.tables.pairs} of {rotation.head_dim} channels, {rotation.pairing} pairs"
    )
    if norms:
        text = f"norm over the {'head' if {*norms.values()} == {rotation.head_dim} else 'token'}, and {text}"
    return subclass(kind, dict(hooks), norms, text)


@contextlib.contextmanager
def _with_classes(classes: Mapping[nn.Module, type]) -> Iterator[None]:
    before = {module: (worker_of(module), type(worker_of(module))) for module in classes}
    try:
        for module, kind in classes.items():
            set_class(module, kind)
        yield
    finally:
        for module, (worker, kind) in before.items():
            if worker is module:
                set_class(module, kind)
            else:
                module.processor = worker


class _Watcher:
    """The calls in one module's method that may be rotations and norms."""

    def __init__(self, owned: set[nn.Module], is_inner: Mapping[Place, bool]) -> None:
        self._owned, self._is_inner = owned, is_inner
        self.rotations: dict[Place, list[Call]] = defaultdict(list)
        self.norms: dict[Place, list[tuple[nn.Module, torch.Size, torch.device]]] = defaultdict(list)

    def see(self, place: Place, function: Any, args: tuple[Any, ...], kwargs: Any, result: Any) -> None:
        if isinstance(function, nn.Module) and function in self._owned:
            x = args[0] if len(args) == 1 and not kwargs else None
            if isinstance(x, Tensor) and x.dim() > 1 and x.shape == getattr(result, "shape", None):
                self.norms[place].append((function, x.shape, x.device))
        # transformers may wrap a function in a module. A method could depend on its object's state.
        elif (inspect.isfunction(function) or isinstance(function, nn.Module)) and (
            call := Call.of(function, args, kwargs, result)
        ):
            self.rotations[place].append(call)

    def hooks(self, recogniser: Recogniser, reasons: list[str]) -> dict[Place, Norm | Rotation]:
        hooks: dict[Place, Norm | Rotation] = {}
        for place, calls in self.rotations.items():
            try:
                hooks[place] = recogniser.rotation(calls, self._is_inner[place])
            except NotRecognised as reason:
                reasons.append(str(reason))
        for place, (first, *others) in self.norms.items() if hooks else ():
            if all(other[0] is first[0] for other in others) and (norm := recogniser.norm(*first)):
                hooks[place] = norm
        return hooks


def _watched(
    model: nn.Module, passes: _Passes, recogniser: Recogniser
) -> tuple[dict[nn.Module, _Plan], list[list[Tensor]]]:
    """Each layer's plan, and the outputs of the model as it is."""
    owned, watchers, running = set(model.modules()), dict[nn.Module, _Watcher](), list[_Watcher]()

    def call(place: Place, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if running:
            running[-1].see(place, function, args, kwargs, result)
        return result

    @cache
    def watching(kind: type) -> tuple[type, dict[Place, bool]] | None:
        if not (places := calls_in(getattr(kind, method_name(kind)))):
            return None
        return subclass(kind, {place: partial(call, place) for place in places}), places

    classes = {}
    with contextlib.ExitStack() as stack:
        for module in filter(_may_attend, model.modules()):
            if found := watching(own_class(worker_of(module))):
                classes[module], places = found
                watchers[module] = _Watcher(owned, places)
                stack.enter_context(
                    module.register_forward_pre_hook(lambda m, _: running.append(watchers[m]))
                )
                stack.enter_context(module.register_forward_hook(lambda *_: running.pop() and None))
        stack.enter_context(_with_classes(classes))
        outputs = _outputs(passes, "its forward pass fails on our input; give a small one as `example`")
    plans, reasons = {}, list[str]()
    for module, watcher in watchers.items():
        if hooks := watcher.hooks(recogniser, reasons):
            plans[module] = own_class(worker_of(module)), tuple(hooks.items())
    if not plans:
        raise NotRecognised(reasons[0] if reasons else "no layer calls a function that rotates by tables")
    return plans, outputs


def _may_attend(module: nn.Module) -> bool:
    """Not a whole model, whose class is held in registries, nor a leaf, nor one of torch's containers."""
    is_torchs = own_class(module).__module__.startswith("torch.")
    return any(True for _ in module.children()) and not is_torchs and not hasattr(module, "save_pretrained")


def _outputs(passes: _Passes, if_it_fails: str) -> list[list[Tensor]]:
    try:
        return [run() for run in passes]
    except (Differs, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{if_it_fails} ({type(error).__name__}: {error})") from error


def _tried(
    plans: dict[nn.Module, _Plan], passes: _Passes, outputs: list[list[Tensor]], device: torch.device
) -> dict[nn.Module, _Plan]:
    """The plans that hold, without the calls for which no kernel ran."""
    trials = {plan: Trial(dict(plan[1]), device) for plan in plans.values()}
    classes = {plan: subclass(plan[0], trial.hooks, trial.norms) for plan, trial in trials.items()}
    with _with_classes({module: classes[plan] for module, plan in plans.items()}):
        for before, after in zip(outputs, _outputs(passes, "it fails with our results"), strict=True):
            check_outputs(before, after)
    kept = {
        module: (plan[0], tuple(hook for hook in plan[1] if hook[0] in trials[plan].used))
        for module, plan in plans.items()
        if trials[plan].used
    }
    if not kept:
        raise NotRecognised(
            "our kernels do not take the dtypes, shapes or devices of its q, k and tables, "
            "or it calls another function each time"
        )
    return kept
