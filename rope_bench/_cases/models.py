"""Grids made from what was read of a model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rope_bench._cases.case import Case
from rope_bench._cases.grid import Axes, Grid
from rope_bench._cases.model_checks import checks_of
from rope_bench._cases.resolve import Impossible, resolve
from rope_bench._cases.scaling import PARAMETER_TYPES, longest_context
from rope_bench._cases.spelling import axis_value
from rope_bench._errors import UsageError
from rope_reference._formats.reading import MAIN_PARTS, Reading
from rope_reference._layer import Layer
from rope_reference._qk_norm import QkNorm
from rope_reference._sections import pair_axes

_SCALING_WORDS = {
    "default": "no scaling",
    "per-axis": "a ladder of frequencies for each axis",
    "factors": "a factor for each frequency",
}
_TIMED_SIZES = (
    ("decode", 1, 1, None),
    ("decode", 64, 1, None),
    ("prefill", 1, 512, "cpu"),
    ("prefill", 4, 4096, "gpu"),
)
_LONGEST_TIMED_CONTEXT = 4096
# The form in which serving engines call a kernel. A backend that takes another gets its own.
_AS_SERVED = {
    "inplace": True,
    "source": "position-table",
    "table_dtype": "float32",
    "positions": "offset",
    "fp8": "none",
    "padding": "none",
    "slot_order": "paged",
}


def describe_model(name: str, model: Reading) -> Iterator[str]:
    for title, layer in _titled(name, model).items():
        parameters = layer.rope_parameters
        last = layer.rotary_start + layer.rotary_dim - 1
        written = f", written {layer.output_pairing}" if layer.output_pairing != layer.pairing else ""
        bases = parameters.get("axis_bases", [parameters["rope_theta"]])
        facts = [
            f"{layer.heads} + {layer.k_heads} heads of {layer.head_dim}",
            f"channels {layer.rotary_start} to {last} rotate",
            f"{layer.pairing} pairing{written}{', conjugate' if layer.conjugate else ''}",
            f"base {', '.join(f'{base:.10g}' for base in bases)}",
            _SCALING_WORDS.get(parameters["rope_type"], f"{parameters['rope_type']} scaling"),
            *([f"{layer.section_layout} sections {list(layer.sections)}"] if layer.sections else []),
            f"context {_context(layer):,}{', negative positions too' if layer.negative_positions else ''}",
            *([_norm_words(layer.qk_norm)] if layer.qk_norm else []),
        ]
        yield f"{title} ({model.kind or 'no model_type'}): {'; '.join(facts)}."
    if model.notes:
        yield from model.notes
        yield "To override, use --set, as in --set pairing=adjacent or --set rotary_dim=64."


def _norm_words(norm: QkNorm) -> str:
    weights = ", with 1 added to the weight" if norm.offset else ""
    weights = weights if norm.weighted else ", with no weight"
    return f"q and k are normed over each {norm.over}{weights}, eps {norm.eps:g}"


def _norm_axes(norm: QkNorm | None) -> Axes:
    if norm is None:
        return {}
    values = {"norm": norm.over, "eps": norm.eps, "norm_offset": norm.offset}
    axes = {axis: (axis_value(axis, value),) for axis, value in values.items()}
    return axes | {"weights": ("random" if norm.weighted else "none",)}


def _checks(name: str, layer: Layer) -> list[Grid]:
    plain = checks_of(name, layer, _axes(layer), _sections(layer), _context(layer))
    if not (norm := _norm_axes(layer.qk_norm)):
        return plain
    # These are sampled, so that a kernel without the norm is judged on the rest.
    return plain + [
        replace(grid.with_axes(norm), name=f"{grid.name}, with its norm", sample=min(grid.sample or 1, 12))
        for grid in plain
    ]


def model_gaps(name: str, model: Reading, *, pairing_is_set: bool = False) -> list[str]:
    """Why a run on this model is incomplete, however many cases pass."""
    gaps = list(model.unread)
    if model.guess and not pairing_is_set:
        gaps.append(f"{model.guess} State it, as in --set pairing=half.")
    return [f"model {name}: {sentence}" for sentence in gaps]


def model_grids(name: str, model: Reading, command: str) -> dict[str, list[Grid]]:
    """The grids of each part and layer type, by its title."""
    grids_of = _workloads if command == "perf" else _checks
    return {title: grids_of(title, layer) for title, layer in _titled(name, model).items()}


def _titled(name: str, model: Reading) -> dict[str, Layer]:
    layers = model.layers | model.disputed
    return {name if part in MAIN_PARTS else f"{name} {part}": layer for part, layer in layers.items()}


def _context(layer: Layer) -> int:
    return longest_context(layer.rope_parameters, layer.max_position_embeddings)


def _axes(layer: Layer) -> Axes:
    parameters = layer.rope_parameters
    kept = {key: value for key, value in parameters.items() if key in PARAMETER_TYPES and value is not None}
    # As in transformers, a beta of 0 means the default.
    kept = {key: value for key, value in kept.items() if value or not key.startswith("beta")}
    if parameters["rope_type"] != "proportional":
        kept.pop("partial_rotary_factor", None)
    # What a config means by leaving these out is not what a suite means.
    if parameters["rope_type"] == "proportional":
        kept.setdefault("partial_rotary_factor", 1.0)
    if parameters["rope_type"] == "yarn" and "factor" not in kept:
        context = layer.max_position_embeddings
        kept["factor"] = context / kept.get("original_max_position_embeddings", context)
    same = layer.output_pairing == layer.pairing
    as_read = ("heads", "k_heads", "head_dim", "rotary_dim", "rotary_start", "pairing")
    values = {axis: getattr(layer, axis) for axis in as_read} | {
        "output_pairing": "same" if same else layer.output_pairing,
        "conjugate": layer.conjugate,
        "base": parameters["rope_theta"],
        "scaling": parameters["rope_type"],
        "scaling_parameters": kept | {"max_position_embeddings": layer.max_position_embeddings},
    }
    axes = {axis: (axis_value(axis, value),) for axis, value in values.items()}
    if kept == {"axis_dims": [layer.head_dim // 2] * 2}:
        # More kernels take this as axial, but that needs positions, and a plain table has none.
        del axes["scaling_parameters"]
        return axes | {"scaling": ("axial", axis_value("scaling", {"rope_type": "per-axis"} | kept))}
    return axes


def layer_case(layer: Layer, **axes: Any) -> Case:
    """The layer's own rotation. Its position axes are the layer's sections, in their order."""
    own = {axis: values[-1] for axis, values in _axes(layer).items()}
    try:
        return resolve(own | {"sections": _sections(layer)[0], "source": "angles"} | axes)
    except Impossible as error:
        raise UsageError(f"the model's RoPE cannot be judged: {error}") from None


def _sections(layer: Layer) -> tuple[str, ...]:
    """Text alone needs no sections, so kernels without them are judged on that."""
    if not layer.sections:
        return ("none",)
    # A case takes sizes that do not add up for proportions, but in a model one axis takes the rest.
    axes = pair_axes(layer.section_layout or "blocked", layer.sections, layer.rotary_dim // 2).tolist()
    sizes = ",".join(str(axes.count(axis)) for axis in range(len(layer.sections)))
    return f"{layer.section_layout}:{sizes}", "none"


def _workloads(name: str, layer: Layer) -> list[Grid]:
    """The rotation alone, as many libraries do no more, and then with each further stage of the chain."""
    rotation, norm = {**_axes(layer), "sections": _sections(layer)[:1]}, _norm_axes(layer.qk_norm)
    decodes = layer.rope_parameters["rope_type"] != "per-axis"  # an image's tokens all come at once
    plain = {**rotation, "dtype": ("bfloat16",), "norm": ("none",), "store": ("none",)}
    chains = {name: plain}
    if norm:
        chains[f"{name}, with its norm"] = {**plain, **norm}
    # Where the end of a head rotates, as in MLA, the cache holds a latent whose width is not read.
    if decodes and layer.k_heads and not layer.rotary_start:
        chains[f"{name}, with its {'norm and ' if norm else ''}store"] = {**plain, **norm, "store": ("kv",)}
    prefer = _AS_SERVED | {"max_position": min(layer.max_position_embeddings, _LONGEST_TIMED_CONTEXT) - 1}
    return [
        Grid(f"{phase} {title}", {**axes, "batch": (batch,), "seq": (seq,)}, device=device, prefer=prefer)
        for title, axes in chains.items()
        for phase, batch, seq, device in _TIMED_SIZES
        if decodes or phase != "decode"
    ]
