"""The cases that hold a kernel to one layer of a model, and what the model needs of it."""

from collections.abc import Iterator
from dataclasses import replace

from rope_bench._cases.case import ASSUMPTIONS, BY_A_MODEL, SPELLINGS
from rope_bench._cases.grid import Axes, Grid
from rope_bench._cases.spelling import CHOICES
from rope_reference._layer import Layer

_LONGEST_SEQUENCE_ELEMENTS = {"cpu": 2**20, "gpu": 2**25}  # of each head
_SMALL_TABLE_ROWS = 8193
_LARGE_TABLE_ELEMENTS = 2**25
_LONG_PROMPT, _BATCHED_PROMPT, _LONGEST_PROMPT = 513, 1367, 2**17
_SHORT_PROMPT = 259  # with few heads, Triton's interpreter can run a program for each head and token
_SHORTEST_PROMPT = 5  # and with this, for each of a model's heads
_LONGEST_AT_FULL_WIDTH = 8192  # for a kernel that takes no other counts of heads than the model's
_BY_POSITION = ("position-table", "angles")
_BY_TOKEN = ("angles", "batch-table")  # these cost no more at far positions
_FEW_HEADS: Axes = {"heads": (2,), "k_heads": (1,)}
_FORMS: Axes = {
    "dtype": ("float32", "bfloat16", "float16"),
    "inplace": (False, True),
    "layout": ("contiguous", "heads-first", "packed-qkv"),
    "table_dtype": CHOICES["table_dtype"],
    "context": ("plain", "no-grad", "inference"),
}


def checks_of(name: str, layer: Layer, rope: Axes, sections: tuple[str, ...], context: int) -> list[Grid]:
    """`sections` holds the model's own first, then "none" for text alone."""
    reach = _reach(layer, context)
    near = tuple(position for position in reach if position < _SMALL_TABLE_ROWS)
    anywhere: Axes = {
        **rope,
        **_FORMS,
        "batch": (1, 2),
        "seq": (1, 3),
        "source": (*_BY_TOKEN, "position-table"),
        "positions": ("scattered", "offset"),
        "max_position": near,
        "sections": sections,
    }
    counted = {**rope, **_FORMS, "batch": (1, 2), "seq": (2, 5), "source": ("table", "angles")}
    narrow = {**rope, **_FEW_HEADS, "batch": (1,), "inplace": (False, True)}
    sizes = {"batch": (1, 2, 9, 33), "seq": (1, 3, 64, 129), "positions": ("scattered", "offset", "sequence")}
    crossed = {**anywhere, **sizes, "source": (*anywhere["source"], "table"), "max_position": near[-1:]}
    loop = {**anywhere, "calls": ("decoding",), "source": _BY_POSITION, "positions": ("offset",)}
    steer = {"batch": 1024, "seq": min(context, _LONGEST_PROMPT), "max_position": context - 1}
    long = {kind: min(context, n // layer.head_dim) for kind, n in _LONGEST_SEQUENCE_ELEMENTS.items()}
    prompts = {"batch": (3,), "seq": (min(context // 2, _BATCHED_PROMPT),), "max_position": near[-1:]}
    assumed = tuple(kind for kind in ASSUMPTIONS if kind not in BY_A_MODEL)
    return [
        Grid(name, {**anywhere, "source": _BY_TOKEN, "max_position": reach}, 48),
        Grid(f"{name}, table by position", {**anywhere, "source": ("position-table",)}, 12),
        Grid(f"{name}, from position 0", counted, 12),
        *(Grid(f"{name}, long sequence", narrow | {"seq": (n,)}, 1, device=kind) for kind, n in long.items()),
        Grid(f"{name}, a batch of prompts", {**anywhere, **_FEW_HEADS, **prompts}, 1),
        *_needs(name, layer, anywhere, context),
        Grid(f"{name}, sizes", crossed, 24, budget=2**24),
        Grid(f"{name}, the kernel's own constants", crossed, 120, budget=2**27, steer=steer),
        Grid(f"{name}, decoding loop", loop, 2),
        Grid(f"{name}, assumptions", {**anywhere, "arguments": assumed}, 2, each="arguments"),
        Grid(f"{name}, backward", {**anywhere, "backward": (True,), "inplace": (False,)}, 3),
        *_as_written(name, anywhere, context),
    ]


def _as_written(name: str, anywhere: Axes, context: int) -> Iterator[Grid]:
    """What the model does to a module, and its config in other spellings."""
    far = {**anywhere, "batch": (1,), "max_position": (min(context, _SMALL_TABLE_ROWS) - 1,)}
    prompt = {
        "seq": (min(context, _LONG_PROMPT),),
        "positions": ("sequence",),
        "heads": (1,),
        "k_heads": (1,),
    }
    for words, axes in (("far positions", far), ("a prompt", far | prompt)):
        cast = axes | {"arguments": ("cast",)}
        yield Grid(f"{name}, {words} after a cast", cast, 2, each="dtype", only="modules")
        loaded = axes | {"arguments": ("default-dtype",)}
        yield Grid(f"{name}, {words}, built in its dtype", loaded, 1, each="dtype", only="modules")
        calls = axes | {"calls": ("shorter", "other-positions", "same-config")}
        yield Grid(f"{name}, {words} after other calls", calls, 2, each="calls", only="modules")
    # What instances share may hold the model's own frequencies by now, so the one that is judged has others.
    second = far | {
        "calls": ("other-base",),
        "base": tuple(base * 4 for base in anywhere["base"]),
        "seq": (3,),
    }
    second["positions"] = ("scattered", "offset", "sequence")
    yield Grid(f"{name}, a second instance", second, 3, only="modules")
    spelled = far | {"arguments": tuple(SPELLINGS), "positions": ("scattered", "offset", "sequence")}
    yield Grid(f"{name}, other spellings", spelled | {"seq": (3,)}, 3, each="arguments", only="configs")


def _reach(layer: Layer, context: int) -> tuple[int, ...]:
    """Positions on both sides of each length at which the scaling may change, and the last of all."""
    trained = int(layer.rope_parameters.get("original_max_position_embeddings", 0))
    lengths = sorted({layer.max_position_embeddings, trained})
    around = [length + step for length in lengths for step in (-2, -1, 0) if 2 < length <= context]
    return tuple(dict.fromkeys([40, *(position for position in around if position < 2**31), context - 1]))


def _needs(name: str, layer: Layer, anywhere: Axes, context: int) -> Iterator[Grid]:
    """A grid for each thing without which the model cannot run."""

    def needed(what: str, sample: int = 2, **axes: tuple[object, ...]) -> Grid:
        return Grid(f"{name}, {what}", {**anywhere, **axes}, sample, need=f"{name}'s {what}")

    def by_rows(grid: Grid, **axes: tuple[object, ...]) -> Grid:
        """For a kernel that knows no positions, as its caller hands it the rows of the table."""
        own = {"source": ("table",), "positions": ("sequence",), **axes}
        return replace(grid.with_axes(own), spare=True, sample=1)

    scaling = layer.rope_parameters["rope_type"]
    prompts = ("sequence", "offset", "scattered")
    sources = (*anywhere["source"], "table")
    yield needed("prefill", seq=(9, 17), positions=prompts, source=sources)
    # With an offset, a prompt as long as the context would end past it.
    one_prompt = {"batch": (1,), "positions": ("sequence", "scattered"), "source": sources}
    yield needed("prefill", 1, seq=(min(context, _SHORT_PROMPT),), **one_prompt, **_FEW_HEADS)
    yield needed("prefill with all its heads", 2, seq=(_SHORTEST_PROMPT,), **one_prompt)
    yield replace(needed("long prompts", 1, seq=(min(context, _LONG_PROMPT),), **one_prompt), compiled=True)
    whole = min(context, _LONGEST_AT_FULL_WIDTH)
    prompt = replace(needed(f"prompts of {whole:,} tokens", 1, seq=(whole,), **one_prompt), compiled=True)
    yield prompt.with_axes(_FEW_HEADS)
    yield replace(prompt, spare=True)
    if scaling not in ("per-axis", "axial"):  # an image's tokens all come at once
        far = (min(context, _SMALL_TABLE_ROWS) - 1,)
        yield (decoding := needed("decoding", seq=(1,), max_position=far))
        yield by_rows(decoding)
        yield (batches := needed("batches", batch=(3, 8), seq=(1,), positions=("offset", "shared")))
        yield by_rows(batches, batch=(1, 3))
    scaled = "" if scaling == "default" else f", with {scaling} scaling"
    end = needed(f"positions up to {context - 1:,}{scaled}", source=_BY_TOKEN, max_position=(context - 1,))
    yield end
    large = context * layer.rotary_dim > _LARGE_TABLE_ELEMENTS
    yield replace(end.with_axes({"source": ("position-table",)}), sample=1 if large else 2)
    # A kernel that takes a cache of all earlier tokens can be given one head of it.
    one_head = {"batch": (1,), "heads": (1,), "k_heads": (1,), "source": anywhere["source"]}
    yield replace(end.with_axes(one_head), spare=True, sample=1)
    # Past the longest prompt, a kernel that knows no positions only gets rows that its caller has chosen.
    longest = (min(context, _LONGEST_PROMPT),)
    yield by_rows(end, batch=(1,), seq=longest, heads=(1,), k_heads=(1,))
    yield by_rows(end, batch=(1,), seq=(whole,))
    if layer.sections:
        yield needed("several position axes", 4, seq=(3, 9), sections=anywhere["sections"][:1])
    if layer.negative_positions:
        yield needed("negative positions", 24, source=_BY_TOKEN, positions=("negative",))
