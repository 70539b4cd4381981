// The fast kernel for a CPU. Follows lanes.cl. Nothing need be aligned, so vectors keep their full width,
// and the last lane overlaps the one before if WIDTH does not divide the pairs.

typedef struct __attribute__((packed)) {
  words bits;
} Unaligned;
#define VECTOR_AT(address) ((global Unaligned*)(address))->bits
#define FIRST_PAIR(lane) min(lane* WIDTH, pairs - WIDTH)
#define CHANNEL(adjacent, lane, i) \
  (adjacent ? 2 * FIRST_PAIR(lane) + i * WIDTH : FIRST_PAIR(lane) + i * pairs)
#define STAGES (MIXED || OVERLAPS)  // in place, a lane would write where a later one reads

void rotate_span(global data_bits* y, global data_bits* x, int pairs, int lanes, local const vector* factors,
                 local words* staged) {
  for (int lane = 0; STAGES && lane < lanes; ++lane) {
    staged[2 * lane] = VECTOR_AT(x + CHANNEL(READ_ADJACENT, lane, 0));
    staged[2 * lane + 1] = VECTOR_AT(x + CHANNEL(READ_ADJACENT, lane, 1));
  }
  for (int lane = 0; lane < lanes; ++lane) {
    words low = STAGES ? staged[2 * lane] : VECTOR_AT(x + CHANNEL(READ_ADJACENT, lane, 0));
    words high = STAGES ? staged[2 * lane + 1] : VECTOR_AT(x + CHANNEL(READ_ADJACENT, lane, 1));
    rotate_lane(&low, &high, factors[2 * lane], factors[2 * lane + 1]);
    VECTOR_AT(y + CHANNEL(WRITE_ADJACENT, lane, 0)) = low;
    VECTOR_AT(y + CHANNEL(WRITE_ADJACENT, lane, 1)) = high;
  }
}

// A work-item finds the factors of `each` tokens of a batch row, then streams through their heads.
kernel void rope_cpu(ARGUMENTS, const uint each) {
  const uint b = get_group_id(1), first = get_group_id(0) * each, count = min(each, (uint)p.seq - first);
  const int pairs = p.pairs, lanes = (pairs + WIDTH - 1) / WIDTH;
  local vector* factors = (local vector*)scratch;
  for (uint t = 0; t < count; ++t) {
    for (int lane = 0; lane < lanes; ++lane) {
      vector c, sine;
      lane_factors(FACTOR_SOURCES, p, b, first + t, FIRST_PAIR(lane) + (int2)(0, WIDTH / 2), &c, &sine);
      factors[2 * (t * lanes + lane)] = c, factors[2 * (t * lanes + lane) + 1] = sine;
    }
  }
  local words* staged = (local words*)(factors + 2 * lanes * count);
  for (long h = 0; h < p.heads + p.k_heads; ++h) {
    for (uint t = 0; t < count; ++t) {
      global data_bits *x = INPUT(b, first + t, h), *y = OUTPUT(b, first + t, h);
      for (long i = 0; COPIES && i < p.head_dim; i += WIDTH)
        VECTOR_AT(y + min(i, p.head_dim - WIDTH)) = VECTOR_AT(x + min(i, p.head_dim - WIDTH));
      rotate_span(y + p.start, x + p.start, pairs, lanes, factors + 2 * lanes * t, staged);
    }
  }
}
