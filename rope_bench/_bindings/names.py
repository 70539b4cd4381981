"""Which of our parameters each of a function's or a constructor's is."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from rope_bench._bindings.parameters import PARAMETERS
from rope_bench._errors import UsageError

_OPPOSITES = {theirs: ours for ours, row in PARAMETERS.items() for theirs in row.opposite.split()}
_OURS = {
    theirs: ours for ours, row in PARAMETERS.items() for theirs in (ours, *row.elsewhere.split())
} | _OPPOSITES
_IN_A_CONSTRUCTOR = dict.fromkeys(("seq_len", "seqlen", "max_seqlen"), "max_length")
_VAGUE = {"cache", "y", "t", "args"}  # with a default, these mostly mean something else


class Named:
    """`parameters` are those that get values, by our names. Raises UsageError if another needs one."""

    def __init__(self, label: str, listed: Iterable[inspect.Parameter], constructor: bool = False) -> None:
        self.label, self._constructor = label, constructor
        self._known = [
            n for n, row in PARAMETERS.items() if row.where != ("call" if constructor else "constructor")
        ]
        named = [p for p in listed if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.all = [parameter.name for parameter in named]
        self.parameters: dict[str, inspect.Parameter] = {}
        # Of two that could be the same, one that needs a value comes first, and then one with our name.
        for parameter in sorted(named, key=lambda p: (p.default is not p.empty, p.name not in PARAMETERS)):
            if ours := self._ours(parameter):
                self.parameters.setdefault(ours, parameter)
        self.parameters = dict(sorted(self.parameters.items(), key=lambda item: self.all.index(item[1].name)))
        bound = {parameter.name for parameter in self.parameters.values()}
        if lacking := [p for p in named if p.default is p.empty and p.name not in bound]:
            raise UsageError("\n".join(map(self._why_unbound, lacking)))
        if positional := [p.name for p in self.parameters.values() if p.kind is p.POSITIONAL_ONLY]:
            raise UsageError(f"{label}: {positional[0]} is passed by keyword, so remove the '/'")

    def is_optional(self, ours: str) -> bool:
        return self.parameters[ours].default is not inspect.Parameter.empty

    def theirs(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        names = {ours: self.parameters[ours].name for ours in arguments}
        return {
            names[o]: not value if names[o].lower() in _OPPOSITES else value for o, value in arguments.items()
        }

    def _ours(self, parameter: inspect.Parameter) -> str:
        optional = parameter.default is not parameter.empty
        word = parameter.name if optional else parameter.name.lower()  # `K=4` is no tensor
        ours = (self._constructor and _IN_A_CONSTRUCTOR.get(word)) or _OURS.get(word, "")
        if ours == "positions" and (parameter.annotation in (int, "int") or type(parameter.default) is int):
            ours = "offset"
        return ours if ours in self._known and not (optional and word in _VAGUE) else ""

    def _why_unbound(self, parameter: inspect.Parameter) -> str:
        name = parameter.name
        if ours := self._ours(parameter):
            return f"{self.label}: {name!r} and {self.parameters[ours].name!r} would both be our {ours}"
        # Only a slip of the keyboard is worth a guess.
        alike = [known for known in self._known if abs(len(known) - len(name)) < 2]
        if slip := difflib.get_close_matches(name.lower(), alike, n=1, cutoff=0.8):
            return f"{self.label}: unknown parameter {name!r}; did you mean {slip[0]!r}?"
        remedy = (
            "a default, or test an instance under --model"
            if self._constructor
            else "a default, or wrap the call"
        )
        return (
            f"{self.label}: unknown parameter {name!r}; ours are {', '.join(self._known)}. Give it {remedy}"
        )
