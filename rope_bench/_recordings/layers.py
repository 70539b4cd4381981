"""Which of a model's RoPEs a recording is held to, where that is not stated outright."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from rope_bench._recordings.dump import Dump
from rope_bench._recordings.fitting import fit
from rope_bench._recordings.judging import Judgement, judged, passes
from rope_bench._stages.explanation import Explanation
from rope_bench._stages.rotation.probes.spans import Span, spans_of
from rope_bench._stages.stage import dtype_name
from rope_reference._layer import Layer
from rope_reference._pairs import other_pairing


def span_of(layer: Layer) -> Span:
    return Span(layer.rotary_start, layer.rotary_dim, layer.pairing, layer.output_pairing)


def as_written(layer: Layer, dump: Dump) -> Layer:
    """transformers moves DeepSeek's adjacent pairs into halves. DeepSeek's own code leaves them in place."""
    return layer if layer.pairing == layer.output_pairing else in_the_order_of(layer, [dump])


def in_the_order_of(layer: Layer, dumps: Iterable[Dump]) -> Layer:
    """With the other output pairing, if all have it. Attention is the same in either if q and k agree."""
    other = other_pairing(layer.output_pairing)
    for dump in dumps:
        spans = spans_of(*dump.sample.values, dtype_name(dump.dtype))
        if not any((span.pairing, span.output_pairing) == (layer.pairing, other) for span in spans):
            return layer
    return replace(layer, output_pairing=other)


def distance(dump: Dump, layer: Layer) -> tuple[bool, bool, bool, float]:
    """Least for the layer type that the dump has, or else for the one whose frequencies it has."""
    found = judged(dump.sample, layer)
    if not found.errors.worst:
        return False, False, False, 0
    fitted = fit(dump.sample)
    has_other_base = not fitted or fitted.keys.get("rope_theta") != layer.rope_parameters["rope_theta"]
    return True, found.mistake().cause in ("frequency", "unknown"), has_other_base, found.errors.wrong


def other_layers_rope(found: Judgement, layers: Mapping[str, Layer]) -> Explanation | None:
    own = found.layer
    for name, layer in layers.items():
        is_alike = (layer.head_dim, layer.sections) == (own.head_dim, own.sections)
        if is_alike and layer.rope_parameters != own.rope_parameters and passes(found.excerpt, layer):
            sentence = f"it has the RoPE of {name} ({_in_brief(layer)}), not its own ({_in_brief(own)})"
            return Explanation(
                "frequency" if span_of(layer) == span_of(own) else "span", "other-layer", sentence
            )
    return None


def _in_brief(layer: Layer) -> str:
    base, kind = layer.rope_parameters["rope_theta"], layer.rope_parameters["rope_type"]
    return f"base {base:,.10g}" + ("" if kind == "default" else f", {kind} scaling")
