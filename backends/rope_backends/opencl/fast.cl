// The two fast kernels. Follows rope.cl. They need a unit channel stride, 16-byte alignment of tensors and
// tables, and one set of factors a token. A lane is WIDTH pairs, held in two vectors.

// Lane l takes vectors l and lanes + l, which coalesces. Only where the pairing changes does the adjacent
// side take two neighbours instead.
#define MIXED (READ_ADJACENT != WRITE_ADJACENT)
#define VECTOR(adjacent, i) (MIXED && adjacent ? 2 * lane + i : i * lanes + lane)
#define FIRST_PAIR(run) (WIDTH / 2 * (READ_ADJACENT && WRITE_ADJACENT ? run * lanes + lane : 2 * lane + run))

#define FACTOR_SOURCES cos_table, sin_table, positions, frequencies, pair_axis, magnitude
void lane_factors(global const table_bits* cos_table, global const table_bits* sin_table,
                  global const long* positions, global const long* frequencies, global const long* pair_axis,
                  float magnitude, const Problem p, uint b, uint s, int lane, int lanes, vector* cosines,
                  vector* sines) {
  const long token_at = AT(p.positions, b, s, 0), first = p.positions.offset < 0 ? s : positions[token_at];
#if ANGLES || AXES > 1
  // The first axes' positions are loaded once, and not behind the loads that say which pairs follow them.
  const long second = AXES > 1 ? positions[token_at + p.positions.head] : 0;
  const long third = AXES > 2 ? positions[token_at + 2 * p.positions.head] : 0;
  float c[WIDTH], sine[WIDTH];
#pragma unroll
  for (int n = 0; n < WIDTH; ++n) {
    const int j = FIRST_PAIR(2 * n / WIDTH) + n % (WIDTH / 2);
    const int axis = AXES > 1 ? pair_axis[p.pair_axis_offset + j] : 0;
    const long position = AXES > 3 ? POSITION(b, s, j) : axis == 0 ? first : axis == 1 ? second : third;
    if (ANGLES) {
      exact_angle(position, frequencies + p.frequencies_offset + j, p.pairs, c + n, sine + n);
    } else {
      const long i = TABLE_INDEX(b, position, 0, j);
      c[n] = load_table(cos_table + i), sine[n] = load_table(sin_table + p.sin_offset + i);
    }
  }
  *cosines = JOIN(vload, WIDTH)(0, c) * magnitude, *sines = JOIN(vload, WIDTH)(0, sine) * magnitude;
#else
  const long row = AT(p.table, b, first, 0), low = row + FIRST_PAIR(0), high = row + FIRST_PAIR(1);
  *cosines = (vector)(load_run(cos_table + low), load_run(cos_table + high));
  *sines = (vector)(load_run(sin_table + p.sin_offset + low), load_run(sin_table + p.sin_offset + high));
#endif
  if (p.conjugate) *sines = -*sines;
}

void rotate_lane(uint4* low, uint4* high, vector c, vector s) {
#if READ_ADJACENT && WRITE_ADJACENT && JOIN(is_bf16_, DATA)
  // A word holds one pair, and each half of it is a float already, so nothing need be shuffled.
  const uint8 words = (uint8)(*low, *high);
  const float8 u = as_float8(words << 16), v = as_float8(words & 0xffff0000);
  const float8 first = u * c - v * s, second = u * s + v * c;
  const uint8 results = BF16_BITS(as_uint8(first), isnan(first)) | BF16_BITS(as_uint8(second), isnan(second))
                                                                       << 16;
  *low = results.lo, *high = results.hi;
#else
  const vector a = unpack(*low), b = unpack(*high);
  const vector u = READ_ADJACENT ? (vector)(a.even, b.even) : a,
               v = READ_ADJACENT ? (vector)(a.odd, b.odd) : b;
  vector first = u * c - v * s, second = u * s + v * c;
  if (WRITE_ADJACENT) {
    const vector even = first, odd = second;
    first.even = even.lo, first.odd = odd.lo, second.even = even.hi, second.odd = odd.hi;
  }
  *low = pack(first), *high = pack(second);
#endif
}

// Vectors first, first + step, ... of those outside the span.
void copy_outside(global uint4* y, global const uint4* x, int start, int span, int length, int first,
                  int step) {
#pragma unroll 1
  for (int i = first; i < length - span; i += step) y[i < start ? i : i + span] = x[i < start ? i : i + span];
}

// A work-group is (lanes, rows). Rows run on through the tokens, `rows` to each, so that every group is full.
kernel void rope_gpu(ARGUMENTS, const uint tokens, const uint rows) {
  const uint row = (uint)get_group_id(0) * (uint)get_local_size(1) + (uint)get_local_id(1);
  // Taken from get_local_size, `lanes` makes NVIDIA's code a tenth slower at widths such as 80.
  const uint lanes = (uint)p.pairs / WIDTH, lane = get_local_id(0), start = p.start / WIDTH;
  // Past the last token or head, an item reads that one: a load behind a branch would be waited for at once.
  const uint token = min(row / rows, tokens - 1), all_heads = p.heads + p.k_heads;
  const uint b = token / (uint)p.seq, s = token % (uint)p.seq, first_head = row % rows;
  uint4 low[HEADS_PER_ITEM], high[HEADS_PER_ITEM];
#pragma unroll
  for (int i = 0; i < HEADS_PER_ITEM; ++i) {
    const uint h = min(first_head + i * rows, all_heads - 1);
    global const uint4* x = (global const uint4*)INPUT(b, s, h) + start;
    low[i] = x[VECTOR(READ_ADJACENT, 0)], high[i] = x[VECTOR(READ_ADJACENT, 1)];
  }
  vector c, sine;
  lane_factors(FACTOR_SOURCES, p, b, s, lane, lanes, &c, &sine);
#pragma unroll
  for (int i = 0; i < HEADS_PER_ITEM; ++i) rotate_lane(&low[i], &high[i], c, sine);
  if (MIXED) barrier(CLK_GLOBAL_MEM_FENCE);  // in place, a pair is written where another is read
#pragma unroll
  for (int i = 0; i < HEADS_PER_ITEM; ++i) {
    const uint h = first_head + i * rows;
    if (row >= tokens * rows || h >= all_heads) continue;
    global uint4* y = (global uint4*)OUTPUT(b, s, h);
    y[start + VECTOR(WRITE_ADJACENT, 0)] = low[i], y[start + VECTOR(WRITE_ADJACENT, 1)] = high[i];
    if (!p.in_place)
      copy_outside(y, (global const uint4*)INPUT(b, s, h), start, 2 * lanes, p.head_dim / WIDTH, lane, lanes);
  }
}

// One work-item a token. It finds the factors once, then streams through the heads in memory order.
kernel void rope_cpu(ARGUMENTS) {
  const uint token = get_group_id(0), b = token / (uint)p.seq, s = token % (uint)p.seq;
  const int lanes = p.pairs / WIDTH, start = p.start / WIDTH;
  local vector* factors = (local vector*)scratch;
  local uint4* staged = (local uint4*)(factors + 2 * lanes);
  for (int lane = 0; lane < lanes; ++lane) {
    vector c, sine;
    lane_factors(FACTOR_SOURCES, p, b, s, lane, lanes, &c, &sine);
    factors[lane] = c, factors[lanes + lane] = sine;
  }
  for (long h = 0; h < p.heads + p.k_heads; ++h) {
    global const uint4* x = (global const uint4*)INPUT(b, s, h);
    global uint4* y = (global uint4*)OUTPUT(b, s, h);
    for (int i = 0; MIXED && i < 2 * lanes; ++i) staged[i] = x[start + i];
    for (int lane = 0; lane < lanes; ++lane) {
      uint4 low = MIXED ? staged[VECTOR(READ_ADJACENT, 0)] : x[start + lane];
      uint4 high = MIXED ? staged[VECTOR(READ_ADJACENT, 1)] : x[start + lanes + lane];
      rotate_lane(&low, &high, factors[lane], factors[lanes + lane]);
      y[start + VECTOR(WRITE_ADJACENT, 0)] = low, y[start + VECTOR(WRITE_ADJACENT, 1)] = high;
    }
    if (!p.in_place) copy_outside(y, x, start, 2 * lanes, p.head_dim / WIDTH, 0, 1);
  }
}
