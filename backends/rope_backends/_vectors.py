"""What the hosts of the Triton and OpenCL kernels need to know about a call's layout."""

from rope_backends._operands import Operands

VECTOR_BYTES = 16


def pair_count(o: Operands) -> int:
    factors = o.cos if o.frequencies is None else o.frequencies
    assert factors is not None
    return factors.shape[-1]


def table_strides(o: Operands) -> tuple[int, ...]:
    """By batch row, by token or position id, by head and by pair; 0 where the table broadcasts."""
    if o.cos is None:
        return 0, 0, 0, 0
    if o.cos.dim() == 2:
        return 0, o.cos.stride(0), 0, o.cos.stride(1)
    return tuple(stride if size > 1 else 0 for size, stride in zip(o.cos.shape, o.cos.stride(), strict=True))


def is_vectorisable(o: Operands) -> bool:
    """Whether a fast kernel applies: 16-byte accesses, and one set of factors for all of a token's heads."""
    size = o.q.element_size()
    counts = [pair_count(o), o.rotary_start, o.q.shape[3]]
    for x in (o.q, o.k, o.q_out, o.k_out):
        if x.numel():
            if x.stride(3) != 1 or x.data_ptr() % VECTOR_BYTES:
                return False
            counts += x.stride()[:3]
    if o.cos is not None and o.sin is not None:
        if o.cos.stride(-1) != 1 or (o.cos.data_ptr() | o.sin.data_ptr()) % VECTOR_BYTES:
            return False
        counts += table_strides(o)[:2]
    aligned = all(count * size % VECTOR_BYTES == 0 for count in counts)
    shared_factors = o.second_cos is None and table_strides(o)[2] == 0
    return aligned and shared_factors and o.q.shape[0] * o.q.shape[1] < 2**31
