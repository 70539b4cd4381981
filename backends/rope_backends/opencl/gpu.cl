// The fast kernel for a GPU. Follows lanes.cl. Tensors and tables are aligned to WIDTH elements.

// Lane l takes vectors l and lanes + l, which coalesces. Only where that would part its pairs does it take
// two neighbours instead.
#define WHOLE_PAIRS (READ_ADJACENT && WRITE_ADJACENT && WIDTH > 1)
#define VECTORS(adjacent) (!WHOLE_PAIRS && adjacent ? 2 * lane + (uint2)(0, 1) : lane + (uint2)(0, lanes))

// Which vector of a head is the nth of those outside the span.
uint outside(uint n, uint start, uint lanes) { return n < start ? n : n + 2 * lanes; }

// A work-group is (lanes, rows). A token has `rows` rows. They run on in the order of memory, so that every
// group is full. With COPIES, further lanes take the vectors outside the span, two each.
kernel void rope_gpu(ARGUMENTS, const uint tokens, const uint rows) {
  const uint row = (uint)get_group_id(0) * (uint)get_local_size(1) + (uint)get_local_id(1);
  // Taken from get_local_size, `lanes` makes NVIDIA's code a tenth slower at widths such as 80.
  const uint lanes = (uint)p.pairs / WIDTH, lane = get_local_id(0), start = p.start / WIDTH;
  const uint copied = (uint)p.head_dim / WIDTH - 2 * lanes;
  const bool rotates = !COPIES || lane < lanes;
  const uint2 rest = (uint2)(outside(lane - lanes, start, lanes),
                             outside(min(lane - lanes + (copied + 1) / 2, copied - 1), start, lanes));
  const uint2 from = rotates ? start + VECTORS(READ_ADJACENT) : rest;
  const uint2 to = rotates ? start + VECTORS(WRITE_ADJACENT) : rest;
  // Past the last token or head, an item reads that one: a load behind a branch would be waited for at once.
  const uint token = HEADS_FIRST ? row % tokens : min(row / rows, tokens - 1),
             all_heads = p.heads + p.k_heads;
  const uint b = token / (uint)p.seq, s = token % (uint)p.seq,
             first_head = HEADS_FIRST ? row / tokens : row % rows;
  words low[HEADS_PER_ITEM], high[HEADS_PER_ITEM];
#pragma unroll
  for (int i = 0; i < HEADS_PER_ITEM; ++i) {
    const uint h = min(first_head + i * rows, all_heads - 1);
    global const words* x = (global const words*)INPUT(b, s, h);
    low[i] = x[from.x], high[i] = x[from.y];
  }
  if (rotates) {
    vector c, sine;
    const int2 runs = as_int2(WHOLE_PAIRS ? RUN_LENGTH * (lane + (uint2)(0, lanes))
                                          : WIDTH * lane + (uint2)(0, RUN_LENGTH));
    lane_factors(FACTOR_SOURCES, p, b, s, runs, &c, &sine);
#pragma unroll
    for (int i = 0; i < HEADS_PER_ITEM; ++i) rotate_lane(&low[i], &high[i], c, sine);
  }
  if (MIXED) barrier(CLK_GLOBAL_MEM_FENCE);  // in place, a pair is written where another is read
#pragma unroll
  for (int i = 0; i < HEADS_PER_ITEM; ++i) {
    const uint h = first_head + i * rows;
    if (row >= tokens * rows || h >= all_heads) continue;
    global words* y = (global words*)OUTPUT(b, s, h);
    y[to.x] = low[i], y[to.y] = high[i];
  }
}
