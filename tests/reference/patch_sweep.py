"""Patches each family of the installed transformers, and holds its outputs and gradients against its own.

    python tests/reference/patch_sweep.py [--inspect] [MODEL_TYPE ...]

Each family is built as in family_sweep.py. Exits with 1 if one differs, or is changed by a refusal.
With --inspect, `inspect_model` is run on it too.
"""

import copy
import sys
import warnings
from collections import Counter

import torch
import transformers
from family_sweep import all_families, build, small_settings, takes

import rope_backends
import rope_bench

TOLERANCE = 1e-4


def calls(model):
    """Other input than patch tries. A family that does not take one of these raises."""
    ids, mask = torch.randint(4, 60, (3, 10)), torch.ones(3, 10, dtype=torch.int64)
    mask[0, :3] = 0
    kind, end = type(model), getattr(model.config, "max_position_embeddings", None) or 64
    given = {"attention_mask": mask, "decoder_input_ids": ids, "use_cache": False}
    plain = {"input_ids": ids} | {name: x for name, x in given.items() if takes(kind, name)}
    yield plain
    if takes(kind, "position_ids"):
        for axes in ((), (2,), (3,), (4,)):
            yield plain | {"position_ids": torch.randint(end, (*axes, 3, 10))}


def outcome(model, arguments, gradients):
    torch.manual_seed(1)
    with torch.set_grad_enabled(gradients):
        output = model(**arguments)[0]
    if not gradients:
        return [output]
    weights = [x for x in model.parameters() if x.requires_grad]
    found = torch.autograd.grad(output, weights, torch.randn_like(output), materialize_grads=True)
    # A gradient that is 0 in exact arithmetic is all rounding, so each is weighed with the largest.
    floor = max(x.abs().max() for x in found if x.numel()) / 100
    return [output.detach(), *(torch.cat([x.flatten(), floor[None]]) for x in found)]


def decoded(model):
    ids = torch.arange(4, 14).view(2, 5)
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return list(model.generate(ids, min_new_tokens=3, max_new_tokens=3, **settings).logits)


def inspected(model):
    """What `inspect_model` finds wrong, or None if it cannot record all of the model."""
    try:
        rows = rope_bench.inspect_model(model)
    except (rope_bench.Unavailable, rope_bench.UsageError):
        return None
    return rows.index[rows.status != "pass"].tolist()


def check(model_type, inspects):
    """("fused", "patched", "refused", "wrong" or "not built", the details)"""
    try:
        own = build(model_type, small_settings(model_type)).eval()
    except Exception as error:
        return "not built", " ".join(str(error).split())[:100]
    model, refusal = copy.deepcopy(own), None
    try:
        rope_backends.patch(model, kernel="torch")
    except ValueError as error:
        refusal = " ".join(str(error).split())[:200]
        if [*map(type, model.modules())] != [*map(type, own.modules())]:
            return "wrong", "a refusal changed it"
    trials = [lambda m, a=a, n=n: outcome(m, a, gradients=n == 0) for n, a in enumerate(calls(own))]
    done = 0
    for trial in trials[:1] if refusal else [*trials, decoded]:
        try:
            due = trial(own)
        except Exception:
            continue
        for a, b in zip(trial(model), due, strict=True):
            if not (a - b).abs().max() <= TOLERANCE * b.abs().max():
                return "wrong", f"off by {(a - b).abs().max() / b.abs().max():.1e} in trial {done}"
        done += 1
    if refusal:
        return "refused", refusal
    if (failures := inspected(model) if inspects else []) != [] and failures != inspected(own):
        return "wrong", "inspect_model finds it changed"
    note = "" if failures == [] else " (inspect_model does not pass it, patched or not)"
    texts = "; ".join(dict.fromkeys(rope_backends.patched_layers(model).values()))
    return "fused" if "norm" in texts else "patched", f"{done} trials: {texts}{note}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    counts = Counter()
    for family in [word for word in sys.argv[1:] if word != "--inspect"] or all_families():
        try:
            verdict, details = check(family, "--inspect" in sys.argv)
        except Exception as error:
            verdict, details = "wrong", f"{type(error).__name__}: {error}"
        counts[verdict] += 1
        print(f"{family:40}{verdict:11}{details}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {v}" for v, n in counts.items()))
    sys.exit(1 if counts["wrong"] else 0)
