"""An instance of a module's class, or of a config's, made from its constructor's names."""

import contextlib
import inspect
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from rope_bench._bindings.configs import ALL_SPELLINGS, LAYER_TYPE, Attributes, of_transformers
from rope_bench._bindings.names import Named
from rope_bench._bindings.parameters import PARAMETERS, Call
from rope_bench._devices.blame import EXHAUSTED
from rope_bench._errors import Unavailable, Unsupported

_BLOCKS = {"rope_parameters", "rope_scaling"}


class Constructor:
    """`names` are all that it is told, also through its config."""

    def __init__(self, kind: type) -> None:
        self._kind, listed = kind, _parameters_of(kind)
        self.named = named = Named(f"{kind.__name__}'s constructor", listed, constructor=True)
        self._given = [name for name in named.parameters if self._is_given(name)]
        self.untested = [name for name in named.all if name not in named.theirs(dict.fromkeys(self._given))]
        self.names, self._config = set(self._given), None
        if "config" in self.names:
            self._config = ConfigMaker(named.parameters["config"], inspect.getattr_static(kind, "__init__"))
            self.names = self.names - {"config"} | self._config.names
        elif self.names & _BLOCKS:
            self.names.add("config")

    def _is_given(self, name: str) -> bool:
        rivals = self.named.parameters.keys() & PARAMETERS[name].rivals.split()
        return not self.named.is_optional(name) or not (rivals or name in ("dtype", "device", "layer_type"))

    @property
    def spellings(self) -> tuple[str, ...]:
        if self._config:
            return self._config.spellings
        has = {
            "new": {"rope_parameters"},
            "old": {"base", "rope_scaling"},
            "mixed": {"base", "rope_parameters"},
        }
        return tuple(spelling for spelling, names in has.items() if names <= self.names) or ("new",)

    def arguments(self, call: Call) -> dict[str, Any]:
        """Plain values, which are equal for equal instances."""
        values = {name: value(call) for name in self._given if (value := PARAMETERS[name].value)}
        if self._config:
            values["config"] = self._config.arguments(call)
        elif (
            call.spelling == "new"
            and values.keys() >= {"rope_parameters", "base"}
            and self.named.is_optional("base")
        ):
            del values["base"]  # it has moved
        return values

    def built(self, arguments: Mapping[str, Any], is_second: bool = False) -> Any:
        """A second instance gets the very objects that the first one got, as a model's layers do."""
        if self._config:
            arguments = {**arguments, "config": self._config.built(arguments["config"])}
        with refusing(self._kind):
            if is_second:
                self._kind(**self.named.theirs(arguments))
            return self._kind(**self.named.theirs(arguments))


class ConfigMaker:
    """A `config` as its annotation asks: an instance of that class, or else both keys and attributes."""

    def __init__(self, parameter: inspect.Parameter, function: Any) -> None:
        self.kind = _annotated_class(
            parameter.annotation, getattr(inspect.unwrap(function), "__globals__", {})
        )
        self._fields = Constructor(self.kind) if self.kind and not _takes_any_key(self.kind) else None
        self.names: set[str] = self._fields.names if self._fields else {"config"}
        self.spellings: tuple[str, ...] = self._fields.spellings if self._fields else ALL_SPELLINGS

    def arguments(self, call: Call) -> dict[str, Any]:
        if self._fields:
            return self._fields.arguments(call)
        case, config = call.job.case, call.config
        if "layer_type" in call.names and (block := config.get("rope_parameters")):
            config |= {
                "rope_parameters": {LAYER_TYPE: block},
                "layer_types": [LAYER_TYPE],
                "num_hidden_layers": 1,
            }
        heads = {"num_attention_heads": case.heads, "num_key_value_heads": case.k_heads or case.heads}
        return config | heads | {"hidden_size": case.heads * config["head_dim"]}

    def built(self, arguments: Mapping[str, Any]) -> Any:
        if self._fields:
            return self._fields.built(arguments)
        kind = self.kind or Attributes
        with refusing(kind):
            if kind.__module__.startswith("transformers."):
                return of_transformers(kind, dict(arguments))
            return kind(**arguments)


@contextlib.contextmanager
def refusing(kind: type) -> Iterator[None]:
    """A constructor that raises does not accept that RoPE, and no wrong value can come of it."""
    try:
        yield
    except (Unavailable, *EXHAUSTED):
        raise
    except Exception as error:
        words = " ".join(str(error).split())[:200]
        raise Unsupported(
            f"{kind.__name__} cannot be built for it: {type(error).__name__}: {words}"
        ) from None


def _takes_any_key(kind: type) -> bool:
    """As of a config.json. transformers' classes do, whatever their signatures say."""
    inherits = any(base.__module__.startswith("transformers.") for base in kind.__mro__)
    return inherits or any(p.kind is p.VAR_KEYWORD for p in _parameters_of(kind))


def _parameters_of(kind: type) -> list[inspect.Parameter]:
    """Of the first class in its line that names any, as a subclass may only hand them on."""
    for base in kind.__mro__:
        with contextlib.suppress(ValueError):  # a built-in class has no signature
            listed = list(inspect.signature(base).parameters.values())
            variable = [p for p in listed if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            if len(listed) > len(variable) or (base is kind and not listed):
                return listed
    return [inspect.Parameter("keys", inspect.Parameter.VAR_KEYWORD)]


def _annotated_class(annotation: object, names: dict[str, Any]) -> type | None:
    """None if a mapping would do, or if it names nothing that can be made."""
    holder = types.SimpleNamespace(__annotations__={"config": annotation})
    try:
        hint = typing.get_type_hints(holder, names)["config"]
    except (NameError, AttributeError, TypeError):  # as when it is imported only for a type checker
        return None
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kind = next(option for option in typing.get_args(hint) if option is not type(None)) if is_union else hint
    if not inspect.isclass(kind) or kind in (Any, object, inspect.Parameter.empty):
        return None
    is_mapping = issubclass(kind, Mapping) or getattr(kind, "_is_protocol", False)
    return None if is_mapping or not _parameters_of(kind) else kind
