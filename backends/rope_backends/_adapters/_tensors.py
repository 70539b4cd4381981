"""What several adapters ask about a case's tensors."""

from collections.abc import Callable, Sequence

import torch

from rope_bench import Case, Job, Launch, meta_tensors

BATCH, SEQ, HEADS, CHANNELS = range(4)


def placements(case: Case) -> list[torch.Tensor]:
    """Where q and k will lie, leaving out an empty one."""
    return [x for x in meta_tensors(case) if x.numel()]


def merges(case: Case, outer: int, inner: int) -> bool:
    """Whether two neighbouring axes of both q and k can be viewed as one, with no copy."""
    return all(
        1 in (x.shape[outer], x.shape[inner]) or x.stride(outer) == x.shape[inner] * x.stride(inner)
        for x in placements(case)
    )


def section_sizes(case: Case) -> list[int]:
    return [int(size) for size in case.sections.partition(":")[2].split(",") if size]


def tokens(x: torch.Tensor) -> torch.Tensor:
    """[batch × seq, heads, head_dim]. Unlike `flatten`, this raises where it would have to copy."""
    return x.view(x.shape[BATCH] * x.shape[SEQ], *x.shape[HEADS:])


def token_table(job: Job, table: torch.Tensor) -> torch.Tensor:
    """A table by sequence index as [1, seq, pairs]; one that has a batch axis is left as it is."""
    return table[None, : job.case.seq] if job.case.source == "table" else table


def doubled_tables(job: Job) -> list[torch.Tensor]:
    """cos and sin as transformers makes them: [batch or 1, seq, rotary_dim], with two equal halves."""
    tables = {"cos": job.cos, "sin": job.sin}
    return [job.constant(name, torch.cat([token_table(job, t)] * 2, dim=-1)) for name, t in tables.items()]


def autograd_launch(
    job: Job,
    forward: Callable[..., Sequence[torch.Tensor]],
    gradients: Sequence[torch.Tensor] | None = None,
) -> Launch:
    """The forward pass is preparation; the launch is autograd's backward pass.

    `forward` takes q, k and any weights of a norm.
    """
    leaves = [x.detach().requires_grad_() for x in (job.q_input, job.k_input, *norm_weights(job))]
    # Not the leaves themselves, which a kernel may not overwrite.
    results = forward(leaves[0].clone(), leaves[1].clone(), *leaves[2:])
    incoming = gradients or (job.q, job.k)
    return lambda: torch.autograd.grad(results, leaves, incoming, retain_graph=True)


def norm_weights(job: Job) -> list[torch.Tensor]:
    return [job.q_weight, job.k_weight] if job.case.norm != "none" and job.case.weights != "none" else []


def whole_rows(first: torch.Tensor) -> torch.Tensor:
    """The cache whose rows hold both k and v, from the one that comes first."""
    return first.as_strided((*first.shape[:3], first.stride(2)), first.stride())
