"""Holds `perf` against what each kernel adds to a real attention layer. It needs an NVIDIA GPU.

    python benchmarks/in_a_layer.py -b cuda -b triton -b sglang -b sglang-norm

Exits with 1 if a time is off by over 0.4 µs and over 15%, or if two kernels 8% apart change places.
"""

import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import torch
import typer
from torch.nn.functional import scaled_dot_product_attention

import rope_bench
from rope_bench._bindings.loading import load_backend
from rope_bench._bindings.spec import parse_specs
from rope_bench._cases.case import AXES
from rope_bench._checks.subject import Subject, open_subject
from rope_bench._devices.choosing import device_named
from rope_bench._stages.operation import Operation
from rope_bench._timing.sets import BufferSets

LAYERS, CONTEXT, HEAD_DIM = 32, 64, 128
GRAPHS, ROUNDS = 6, 3  # each capture of the same work has a time of its own
PLACEMENTS = 4  # of the tables and positions, whose addresses would otherwise decide between close kernels
CLOSE_US, CLOSE_SHARE, APART = 0.4, 0.15, 1.08
Step = tuple[torch.Tensor, Callable[[], object]]  # where a layer's projection goes, and its RoPE kernel


class Stack:
    """The attention blocks of a decoding model, each with its own weights and its own keys and values."""

    def __init__(self, heads: int, k_heads: int, hidden: int, tokens: int) -> None:
        self._query_shape = tokens, k_heads, heads // k_heads, HEAD_DIM
        self._x = _random(tokens, hidden)
        self._into = _random(LAYERS, (heads + 2 * k_heads) * HEAD_DIM, hidden)
        self._out_of = _random(LAYERS, hidden, heads * HEAD_DIM)
        self._context = _random(LAYERS, 2, tokens, CONTEXT, k_heads, HEAD_DIM).transpose(3, 4)

    def run(self, steps: Sequence[Step], with_kernel: bool) -> None:
        for layer, (qkv, kernel) in enumerate(steps):
            torch.mm(self._x, self._into[layer].T, out=qkv)
            if with_kernel:
                kernel()
            q = qkv[:, : self._out_of.shape[2]].view(self._query_shape)
            attended = scaled_dot_product_attention(q, *self._context[layer])
            torch.mm(attended.reshape(len(q), -1), self._out_of[layer].T)

    def added_us(self, steps: Sequence[Step]) -> float:
        """What the kernel adds to one layer, with all of them in one graph."""
        self.run(steps, True)
        pool = torch.cuda.graph_pool_handle()
        pairs = [
            [self._graph(steps, with_kernel, pool) for with_kernel in (True, False)] for _ in range(GRAPHS)
        ]
        return statistics.median(_us(whole) - _us(rest) for whole, rest in pairs * ROUNDS) / len(steps)

    def _graph(self, steps: Sequence[Step], with_kernel: bool, pool: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool)
        self.run(steps, with_kernel)
        graph.capture_end()
        return graph


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * shape[-1] ** -0.5


def _us(graph: torch.cuda.CUDAGraph) -> float:
    """Of one step of decoding that follows another."""
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    graph.replay()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop)) * 1e3


def steps_of(subject: Subject, case: rope_bench.Case) -> list[Step]:
    width = (case.heads + 2 * case.k_heads) * case.head_dim
    operation = Operation(case, subject.device, on_device=True)
    sets = BufferSets(subject, operation, PLACEMENTS, LAYERS // PLACEMENTS)
    launches = [layer.launch for part in sets.prepared(fresh=True) for layer in part]
    projections = [inputs["q"].as_strided((case.batch, width), (width, 1)) for inputs in sets.inputs()]
    return list(zip(projections, launches, strict=True))


def layer_times(rows: pd.DataFrame, backends: Sequence[str], hidden: int) -> Iterator[tuple[Any, float]]:
    """For each of `perf`'s rows, its index and the time in a real layer."""
    device = device_named("cuda")  # from here on, all work is on its stream
    subjects = {
        spec.label: open_subject(load_backend(spec), str(device.tensors), None, None)
        for spec in parse_specs(backends)
    }
    for _, own in rows.groupby("batch"):
        records = own.to_dict("records")
        stack = Stack(records[0]["heads"], records[0]["k_heads"], hidden, records[0]["batch"])
        for index, row in zip(own.index, records, strict=True):
            case = rope_bench.Case(**{axis: row[axis] for axis in AXES})
            yield index, stack.added_us(steps_of(subjects[row["backend"]], case))


def misses(rows: pd.DataFrame) -> Iterator[str]:
    for (grid, tokens), own in rows.groupby(["grid", "batch"], sort=False):
        timings: list[Any] = list(own.itertuples())
        for row in timings:
            if abs(row.time_us - row.layer_us) > max(CLOSE_US, CLOSE_SHARE * row.layer_us):
                yield f"{grid}, {tokens} tokens: {row.backend} is off by {row.time_us - row.layer_us:+.2f} µs"
        for quick, slow in itertools.permutations(timings, 2):
            if slow.layer_us >= APART * quick.layer_us and slow.time_us <= quick.time_us:
                yield f"{grid}, {tokens} tokens: perf puts {slow.backend} before {quick.backend}"


def main(
    backends: Annotated[list[str], typer.Option("-b", "--backend", help="As rope-bench takes it.")],
    heads: int = 32,
    k_heads: int = 8,
    hidden: int = 4096,
    tokens: Annotated[list[int], typer.Option(help="Repeatable.")] = [1, 8, 64, 256],  # noqa: B006
    seconds: Annotated[float, typer.Option(help="As perf's --seconds.")] = 0.5,
    csv: Annotated[Path | None, typer.Option(help="Write the table here too.")] = None,
) -> None:
    """The default sizes are those of Qwen3 8B."""
    rows = rope_bench.perf(
        *backends,
        suite=Path(__file__).with_suffix(".toml"),
        axes={"heads": heads, "k_heads": k_heads, "batch": tokens},
        device="cuda",
        seconds=seconds,
    )
    failed = rows[~rows["status"].isin(["pass", "unsupported"])]
    rows = rows[rows["status"] == "pass"].sort_values("ordinal", kind="stable")
    rows["layer_us"] = pd.Series(dict(layer_times(rows, backends, hidden)))
    table = rows[
        ["device", "heads", "k_heads", "grid", "batch", "backend", "layer_us", "time_us", "floor_us"]
    ]
    if csv:
        table.round(3).to_csv(csv, index=False)
    headings = {"grid": "chain", "batch": "tokens", "layer_us": "in a layer, µs", "time_us": "perf, µs"}
    print(table.iloc[:, 3:].rename(columns=headings).to_string(index=False, float_format="%.2f"))
    problems = [*misses(rows), *(f"{row.backend}, {row.case}: {row.reason}" for row in failed.itertuples())]
    print("\n".join(problems) or f"perf agrees on all {len(rows)} times, and on their order.")
    raise typer.Exit(1 if problems else 0)


if __name__ == "__main__":
    typer.run(main)
