"""What `patch` gains end to end: whole training steps and `generate`, at real sizes with random weights.

    python benchmarks/in_a_model.py [--out FILE.csv] [--tiny]

Each way has a process of its own. All compile side by side, and are then timed one at a time. Exits with 1
if a way fails, if its losses leave those of the model as it is, or if `patch` is slower than that.
"""

import argparse
import gc
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from typing import Any, Literal, NamedTuple

import pandas as pd
import torch
from torch import nn

import rope_backends

OWN, PATCH, LIGER, COMPILE, BOTH = "as it is", "patch", "Liger", "torch.compile", "patch + torch.compile"
STEPS, GENERATIONS, NEW_TOKENS = 20, 5, 24
MOST_LOSS_GAP = 0.01
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
QWEN3_06B = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
QWEN3_06B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}
TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1}

Step = Callable[[], torch.Tensor | None]  # returns its loss, if it has one
# "warm-up" has the real layers' shapes, which is all that a compiler needs, in far less memory.
Size = Literal["real", "warm-up", "tiny"]


def qwen3(way: str, size: Size, layers: int = 28) -> Any:
    from transformers import AutoModelForCausalLM, Qwen3Config

    if way == LIGER:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        # Its RoPE and its RMSNorm, which it also puts in place of the model's other norms.
        apply_liger_kernel_to_qwen3(swiglu=False, fused_linear_cross_entropy=False)
    sizes = {"real": QWEN3_06B, "warm-up": QWEN3_06B | {"vocab_size": 64}, "tiny": TINY}[size]
    config = Qwen3Config(num_hidden_layers=layers if size == "real" else 2, **sizes)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return rope_backends.patch(model) if way in (PATCH, BOTH) else model


def training(model: nn.Module, loss_of: Callable[[], torch.Tensor]) -> Step:
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True)

    def step() -> torch.Tensor:
        (loss := loss_of()).backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step


def train_qwen3(way: str, size: Size) -> Step:
    model = qwen3(way, size)
    for layer in model.model.layers if way in (COMPILE, BOTH) else ():
        layer.compile(fullgraph=True)

    def loss() -> Any:
        # A small part of the vocabulary, so that there is something to learn in so few steps.
        tokens = torch.randint(64, (1, 4 if size == "tiny" else 4096), device=DEVICE)
        return model(tokens, labels=tokens, use_cache=False).loss

    return training(model, loss)


def train_wan(way: str, size: Size) -> Step:
    from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed, WanTransformerBlock

    heads, hidden, latents = (2, 32, (1, 4, 4)) if size == "tiny" else (40, 13824, (5, 60, 104))
    with torch.device(DEVICE):
        block = WanTransformerBlock(heads * 128, hidden, heads, cross_attn_norm=True).bfloat16()
        tables = WanRotaryPosEmbed(128, (1, 2, 2), 1024).float()(torch.empty(1, 16, *latents))
        rows = {"hidden_states": tables[0].shape[1], "encoder_hidden_states": 512, "temb": 6}
        given: dict[str, Any] = {name: torch.randn(1, n, heads * 128).bfloat16() for name, n in rows.items()}
    given["hidden_states"].requires_grad_()  # as in any block but the first
    given["rotary_emb"] = tables
    if way in (PATCH, BOTH):
        rope_backends.patch(block, given)
    if way in (COMPILE, BOTH):
        block.compile(fullgraph=True)
    return training(block, lambda: block(**given).float().square().mean())


def generate(way: str, size: Size, layers: int) -> Step:
    model, count = qwen3(way, size, layers).eval(), 2 if size == "tiny" else NEW_TOKENS
    prompt = torch.randint(64, (1, 4 if size == "tiny" else 128), device=DEVICE)
    # With a static cache on a GPU, transformers compiles the decoding step, and replays it as a CUDA graph.
    settings = {"cache_implementation": "static"} if way in (COMPILE, BOTH) else {}

    def step() -> None:
        model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, **settings)

    return step


class Workload(NamedTuple):
    make: Callable[[str, Size], Step]
    trains: bool
    ways: tuple[str, ...]


WORKLOADS = {
    "Qwen3 0.6B, a step on 4,096 tokens": Workload(train_qwen3, True, (OWN, PATCH, LIGER, COMPILE, BOTH)),
    "a block of Wan 14B, a step on 7,800 tokens": Workload(train_wan, True, (OWN, PATCH, COMPILE, BOTH)),
    "Qwen3 0.6B, generate": Workload(partial(generate, layers=28), False, (OWN, PATCH, LIGER)),
    # The whole model would take minutes to compile.
    "2 of its layers, generate": Workload(partial(generate, layers=2), False, (OWN, COMPILE, BOTH)),
}


def measure(name: str, way: str, size: Size, all_warm: Any, turn: Any) -> dict[str, Any]:
    workload, times, losses = WORKLOADS[name], [], []
    try:
        step = workload.make(way, "warm-up" if workload.trains and size == "real" else size)
        step(), step()
        if workload.trains:
            del step  # all of them at once would not fit
        gc.collect()
        torch.cuda.empty_cache()
    finally:
        all_warm.wait()
    with turn:
        torch.manual_seed(0)
        if workload.trains:
            step = workload.make(way, size)
        for number in range(2 if size == "tiny" else STEPS if workload.trains else GENERATIONS):
            if number == 1 and DEVICE == "cuda":
                torch.cuda.reset_peak_memory_stats()
            start, loss = time.perf_counter(), step()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
            losses += [] if loss is None else [float(loss)]
        peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else float("nan")
        del step
        gc.collect()
        torch.cuda.empty_cache()
    device = torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu"
    figures = {"ms": 1000 * statistics.median(times[1:]), "peak_mib": peak / 2**20, "losses": losses}
    return {"device": device, "workload": name, "way": way} | figures


def table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    own = {row["workload"]: row for row in rows if row["way"] == OWN}
    lines = []
    for row in sorted(rows, key=lambda row: [*WORKLOADS].index(row["workload"])):
        base = own.get(row["workload"], {"ms": float("nan"), "losses": []})
        gaps = [abs(a / b - 1) for a, b in zip(row["losses"], base["losses"], strict=False)]
        gap = float(torch.tensor(gaps).nan_to_num(float("inf")).max()) if gaps else None
        line = row | {"speed_up": base["ms"] / row["ms"], "loss_gap": gap}
        lines.append(line | {"losses": " ".join(f"{loss:.5g}" for loss in row["losses"])})
    return pd.DataFrame(lines).astype({"loss_gap": float})


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", default="in-a-model.csv")
    parser.add_argument("--way", action="append", help="only this way, and the model as it is")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the script; they time nothing")
    options = parser.parse_args()
    if DEVICE == "cpu" and not options.tiny:
        parser.error("the real sizes need a GPU")
    jobs = [(name, way) for name, workload in WORKLOADS.items() for way in workload.ways]
    jobs = [job for job in jobs if not options.way or job[1] in (OWN, *options.way)]
    size = "tiny" if options.tiny else "real"
    context, rows = multiprocessing.get_context("spawn"), []
    with context.Manager() as shared, ProcessPoolExecutor(len(jobs), context) as pool:
        all_warm, turn = shared.Barrier(len(jobs)), shared.Lock()
        for done in as_completed([pool.submit(measure, *job, size, all_warm, turn) for job in jobs]):
            if error := done.exception():
                traceback.print_exception(error)
            else:
                rows.append(done.result())
                table(rows).to_csv(options.out, index=False, float_format="%.5g")
    if not rows:
        return 1
    found = table(rows)
    print(found.drop(columns=["device", "losses"]).to_string(index=False, float_format="%.4g", na_rep=""))
    slower = not options.tiny and (found["speed_up"][found["way"] == PATCH] < 1).any()
    return int(len(rows) < len(jobs) or slower or (found["loss_gap"] > MOST_LOSS_GAP).any())


if __name__ == "__main__":
    sys.exit(main())
