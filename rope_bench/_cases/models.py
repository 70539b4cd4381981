"""Grids made from what was read of a model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rope_bench._cases.grid import Axes, Grid
from rope_bench._cases.model_checks import checks_of
from rope_bench._cases.model_workloads import workloads_of
from rope_bench._cases.scaling import PARAMETER_TYPES
from rope_bench._cases.spelling import axis_value
from rope_reference._formats.reading import MAIN_PARTS, Reading
from rope_reference._layer import Layer
from rope_reference._qk_norm import QkNorm

_SCALING_WORDS = {
    "default": "no scaling",
    "per-axis": "a ladder of frequencies for each axis",
    "factors": "a factor for each frequency",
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


def _with_norm(layer: Layer, grids: Sequence[Grid]) -> list[Grid]:
    """Sampled, so that a kernel without the norm is judged on the rest."""
    if not (axes := _norm_axes(layer.qk_norm)):
        return []
    return [
        replace(grid.with_axes(axes), name=f"{grid.name}, with its norm", sample=min(grid.sample or 1, 12))
        for grid in grids
    ]


def model_gaps(name: str, model: Reading, *, pairing_is_set: bool = False) -> list[str]:
    """Why a run on this model is incomplete, however many cases pass."""
    guess = (
        [f"{model.guess} State it, as in --set pairing=half."] if model.guess and not pairing_is_set else []
    )
    return [f"model {name}: {sentence}" for sentence in (*model.unread, *guess)]


def model_grids(name: str, model: Reading, command: str) -> dict[str, list[Grid]]:
    """The grids of each part and layer type, by its title."""
    if command == "perf":
        return {title: _workloads(title, layer) for title, layer in _titled(name, model).items()}
    plain = {title: _checks(title, layer) for title, layer in _titled(name, model).items()}
    return {
        title: plain[title] + _with_norm(layer, plain[title]) for title, layer in _titled(name, model).items()
    }


def _titled(name: str, model: Reading) -> dict[str, Layer]:
    layers = model.layers | model.disputed
    return {name if part in MAIN_PARTS else f"{name} {part}": layer for part, layer in layers.items()}


def _context(layer: Layer) -> int:
    """The longest context that the model claims: YaRN and linear scaling may reach past the stated one."""
    parameters = layer.rope_parameters
    trained = parameters.get("original_max_position_embeddings", layer.max_position_embeddings)
    stretched = trained * parameters.get("factor", 1) if parameters["rope_type"] in ("yarn", "dynamic") else 0
    return min(2**31, max(layer.max_position_embeddings, int(stretched)))


def _axes(layer: Layer) -> Axes:
    parameters = layer.rope_parameters
    kept = {key: value for key, value in parameters.items() if key in PARAMETER_TYPES and value is not None}
    # As in transformers, a beta of 0 means the default.
    kept = {key: value for key, value in kept.items() if value or not key.startswith("beta")}
    if parameters["rope_type"] != "proportional":
        kept.pop("partial_rotary_factor", None)
    same = layer.output_pairing == layer.pairing
    values = {
        **{
            axis: getattr(layer, axis)
            for axis in ("heads", "k_heads", "head_dim", "rotary_dim", "rotary_start")
        },
        "pairing": layer.pairing,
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


def _sections(layer: Layer) -> tuple[str, ...]:
    """Text alone needs no sections, so kernels without them are judged on that."""
    sizes = ",".join(map(str, layer.sections))
    return (f"{layer.section_layout}:{sizes}", "none") if layer.sections else ("none",)


def _checks(name: str, layer: Layer) -> list[Grid]:
    return checks_of(name, layer, _axes(layer), _sections(layer), _context(layer))


def _workloads(name: str, layer: Layer) -> list[Grid]:
    rotation = {**_axes(layer), "sections": _sections(layer)[:1]}
    return workloads_of(name, layer, rotation, _norm_axes(layer.qk_norm))
