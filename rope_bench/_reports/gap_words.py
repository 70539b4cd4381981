"""Plain words for what a run did not test.

A results file holds the names of features and grids, which `compare` matches and which never change.
"""

from typing import TypeAlias

from rope_bench._wording import (
    BY_BACKEND,
    IN_ANOTHER_SUITE,
    ITS_OWN_CHOICE,
    LEFT_OUT,
    NEEDS_A_GPU,
    NEVER_RAN,
    NOT_DECLARED,
    OUTSIDE_WHEN,
)

# The gravest first. What a kernel accepts can be wrong unnoticed; what it does not offer cannot.
REASONS = {
    IN_ANOTHER_SUITE: "only in `verify -s standard`",
    NEVER_RAN: "no case reached this code",
    ITS_OWN_CHOICE: "the kernel declares no support for",
    OUTSIDE_WHEN: "turned down by the kernel's `when`",
    BY_BACKEND: "turned down by the kernel",
    LEFT_OUT: "not in this run",
    NEEDS_A_GPU: "needs a GPU",
    "needs a newer GPU": "needs a newer GPU",
    "it does not run on torch's streams": "the kernel does not run on torch's streams",
    "it has its own queue": "the kernel does not run on torch's streams",
    NOT_DECLARED: "not offered by the kernel",
}

# Names that stand for others, most of them from earlier releases.
SYNONYMS = {
    "the corner cases and vast sizes of `-s standard`": ("corner cases", "vast sizes"),
    "the corner cases of `-s standard`": ("corner cases",),
    "the hazards of `-s standard`": ("corner cases",),
    "the vast sizes of `-s limits`": ("vast sizes",),
    "conjugate": ("the inverse rotation",),
    "a trailing span": ("rotating the end of a head",),
}


def _all_as(words: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, words)


# Each phrase takes the words of those of its names that a run lacks. What most users need comes first.
Topic: TypeAlias = tuple[str, dict[str, str]]
FEATURES: list[Topic] = [
    ("{}", {"corner cases": "corner cases", "vast sizes": "very large sizes"}),
    ("{} inputs", {dtype: dtype for dtype in ("bfloat16", "float16", "float32", "float64")}),
    ("pairs of {}", {"half pairing": "channels half a head apart (NeoX style)"}),
    ("pairs of {}", {"adjacent pairing": "neighbouring channels (GPT-J style)"}),
    ("{}", {"position ids": "position ids", "int32 positions": "int32 positions"}),
    ("{}", {"backward": "the backward pass"}),
    ("{}", {"q and k in one call": "q and k in one call", "no key heads": "q without k"}),
    (
        "rotating {}",
        {"partial rotation": "part of a head", "rotating the end of a head": "only a head's last channels"},
    ),
    (
        "{} scaling",
        {"linear scaling": "linear", "dynamic scaling": "dynamic", "yarn scaling": "YaRN"}
        | {"longrope scaling": "LongRoPE", "llama3 scaling": "Llama 3"},
    ),
    (
        "{} tensors",
        {"heads-first tensors": "heads-first", "tokens before batch rows": "sequence-first"}
        | {"packed QKV": "packed QKV", "a channel stride": "strided", "misaligned tensors": "misaligned"},
    ),
    ("working {}", {"in place": "in place", "out of place": "out of place"}),
    ("{}", {"several position axes": "image and video positions (M-RoPE)"}),
    (
        "fusing with {}",
        {"norm": "a norm", "fp8": "an fp8 cast", "cache store": "a KV-cache write"}
        | {"cache append": "attention"},
    ),
    ("{}", {"LayerNorm, biases, a later norm and float32 weights": "other norms, such as LayerNorm"}),
    ("{}", {"computed scales": "computing fp8 scales"}),
    ("{}", {"the inverse rotation": "the inverse rotation"}),
]
HAZARDS: list[Topic] = [
    (
        "some sizes of real models in {}",
        _all_as("prefill", "real prefill", "real prefill, heads of 256", "real sizes, crossed", "model sizes")
        | _all_as("prefill", "models' shapes in prefill", "enough work for the fast path")
        | _all_as("decoding", "real decode", "real decoding batches, crossed", "models' shapes in decoding"),
    ),
    (
        "{}",
        {"graph replay": "CUDA graphs"}
        | _all_as("streams", "stream order", "busy stream")
        | {"dependent launch": "overlapping launches"},
    ),
    (
        "some very large {}",
        _all_as("tensors", *(f"{axis} offset past 2^31" for axis in ("batch", "token", "head")))
        | _all_as("tensors", *(f"dense {part} past 2^31" for part in ("batches", "tokens", "strided view")))
        | _all_as("tensors", *(f"{axis} past 65,535" for axis in ("batch", "tokens", "heads")))
        | _all_as("tensors", "more than 65,536 tokens", "more than 65,536 batch rows")
        | _all_as("tensors", "a whole context at full width", "a whole context with wide heads")
        | _all_as("positions", "far table rows", "far positions"),
    ),
    (
        "some unusual {}",
        _all_as("head sizes", "awkward widths", "wide heads", "vector widths", "narrow vectors")
        | _all_as("head counts", "head tiles")
        | _all_as("lengths", "token tiles", "long sequences", "dispatch thresholds", "decoding batches")
        | _all_as("lengths", "empty batch", "empty sequence", "ragged batches with empty sequences")
        | _all_as("input values", "asymmetric data", "tiny, huge and cancelling values", "NaN and infinity")
        | _all_as("strides", "tables that are halves of one cache", "output with other strides")
        | _all_as("strides", "slices of longer sequences")
        | _all_as("lengths", "ragged batches that start with their mean length")
        | _all_as("lengths", "many tokens in several rows"),
    ),
    (
        "state that is kept between {}",
        _all_as("calls", "call sequences", "decoding loop", "tables that are rewritten")
        | _all_as(
            "calls",
            "call sequences with offsets",
            "a prompt after another request",
            "a config that layers share",
        )
        | _all_as("calls", "new positions in the same buffer", "a module's earlier calls")
        | _all_as("calls", "a longer input than any before", "a module's prefill, then decoding"),
    ),
    (
        "calls under {}",
        {"autocast and TF32": "autocast", "forward pass of training": "autograd"}
        | _all_as("inference mode", "a first call under inference mode")
        | _all_as("inference mode", "training after a call under inference mode")
        | {"counts of threads": "other thread counts"},
    ),
    (
        "casting a module with {}",
        _all_as(
            ".to(dtype)",
            "a module that is cast",
            "a longer input after a cast",
            "a module that is built in 16 bits",
        ),
    ),
    (
        "configs in {} spellings",
        {"a config in the old spelling": "old", "a config in a mixed spelling": "mixed"},
    ),
    ("{}", {"the kernel's own constants": "sizes that its source names"}),
]

# For a feature: a short word, and the grids that probe it further. Where the feature itself is untested,
# they go without saying.
CORNERS: dict[str, tuple[str, list[str]]] = {
    "position ids": (
        "positions",
        [
            "int32 positions",
            "far table rows",
            "far positions",
            "boundary positions",
            "prompts",
            "positions that are nearly consecutive",
            "an offset for each sequence",
            "positions that are a slice",
            "positions that are transposed or expanded",
        ],
    ),
    "backward": (
        "the backward pass",
        [
            "autograd",
            "another forward pass before the backward pass",
            "q or k frozen",
            "NaN and infinity in a gradient",
            "weights of 0",
            "weights that are frozen",
            "a norm's backward pass",
            "weights' gradients over many rows",
        ],
    ),
    "q and k in one call": (
        "q with k",
        ["more key heads than query heads", "q and k in different layouts", "a cache past 2^31"],
    ),
    "partial rotation": ("partial rotation", ["rotating the end of a head", "spans that end within a lane"]),
    "several position axes": (
        "M-RoPE",
        [
            "position axes",
            "image models' axes",
            "real models' axes",
            "an image between texts",
            "real prefill, several axes",
            "real decode, several axes",
        ],
    ),
    "yarn scaling": (
        "scaling",
        [
            "scaling",
            "scaling thresholds",
            "scaling thresholds by length",
            "scaling parameters",
            "dynamic scaling's threshold",
            "longrope's threshold",
            "each scaling key alone and absent",
            "a GGUF's frequencies and axes",
            "models' frequencies at their sizes",
        ],
    ),
    "norm": (
        "the norm",
        [
            "weights that are rewritten",
            "weights of 0",
            "weights that are frozen",
            "LayerNorm, biases, a later norm and float32 weights",
            "a norm's backward pass",
            "weights' gradients over many rows",
        ],
    ),
    "fp8": (
        "fp8",
        [
            "scales that are rewritten",
            "scales of 1",
            "one scale for k and v",
            "computed scales",
            "computed scales in wide heads",
        ],
    ),
    "computed scales": ("fp8", ["computed scales in wide heads"]),
    "cache store": (
        "the KV cache",
        [
            "MLA's shared row",
            "MLA's row as one head",
            "slots past 2^16",
            "a batch of padding alone",
            "pages past 2^16",
            "one scale for k and v",
            "more key heads than a block has threads for",
            "page offset past 2^31",
            "a cache past 2^31",
        ],
    ),
    "cache append": (
        "the KV cache",
        [
            "new tokens past a tile",
            "long histories",
            "lengths that advance",
            "cache rows past 2^31",
            "block tables past 2^16",
        ],
    ),
}

# What a declaration leaves untested. A report repeats the declaration after it.
DECLARED = {
    "assumes dense-tables": "cos and sin tables that are not contiguous",
    "assumes constant-tables": "cos and sin tables that change between calls",
    "assumes constant-weights": "weights and scales that change between calls",
    "assumes dense-positions": "position ids, lengths and block tables that are not contiguous",
    "assumes one-spelling": "configs in other spellings",
    "assumes constant-positions": "positions that change between calls",
    "assumes never-cast": "casting the module with .to(dtype), or building it in that dtype",
    'keys="cache"': "the k that it returns beside the cache",
    "backward=False": "the backward pass",
}
