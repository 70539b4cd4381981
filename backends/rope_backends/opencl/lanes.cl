// What the two fast kernels share. Follows rope.cl and vectors.cl. They need a unit channel stride, and one
// set of factors a token. A lane is WIDTH pairs, held in two vectors.

#define MIXED (READ_ADJACENT != WRITE_ADJACENT)

// A lane's pairs are two runs, from pairs runs.x and runs.y.
void lane_factors(FACTOR_PARAMETERS, const Problem p, uint b, uint s, int2 runs, vector* cosines,
                  vector* sines) {
  const long token_at = AT(p.positions, b, s, 0), first = p.positions.offset < 0 ? s : positions[token_at];
#if ANGLES || AXES > 1 || WIDTH == 1
  // The first axes' positions are loaded once, and not behind the loads that say which pairs follow them.
  const long second = AXES > 1 ? positions[token_at + p.positions.head] : 0;
  const long third = AXES > 2 ? positions[token_at + 2 * p.positions.head] : 0;
  float c[WIDTH], sine[WIDTH];
#pragma unroll
  for (int n = 0; n < WIDTH; ++n) {
    const int j = n < RUN_LENGTH ? runs.x + n : runs.y + n - RUN_LENGTH;
    const int axis = AXES > 1 ? pair_axis[p.pair_axis_offset + j] : 0;
    const long position = AXES > 3 ? POSITION(b, s, j) : axis == 0 ? first : axis == 1 ? second : third;
    if (ANGLES) {
      exact_angle(position, frequencies + p.frequencies_offset + j, p.pairs, c + n, sine + n);
    } else {
      const long i = TABLE_INDEX(b, position, 0, j);
      c[n] = load_table(cos_table + i), sine[n] = load_table(sin_table + p.sin_offset + i);
    }
  }
  *cosines = vector_of(c) * magnitude, *sines = vector_of(sine) * magnitude;
#else
  const long row = AT(p.table, b, first, 0), low = row + runs.x, high = row + runs.y;
  *cosines = (vector)(load_run(cos_table + low), load_run(cos_table + high));
  *sines = (vector)(load_run(sin_table + p.sin_offset + low), load_run(sin_table + p.sin_offset + high));
#endif
  if (p.conjugate) *sines = -*sines;
}

#define is_bf16_bf16 1
void rotate_lane(words* low, words* high, vector c, vector s) {
#if WIDTH == 1
  const vector u = unpack(low), v = unpack(high);
  pack(low, u * c - v * s), pack(high, u * s + v * c);
#elif READ_ADJACENT && WRITE_ADJACENT && JOIN(is_bf16_, DATA)
  // A word holds one pair, and each half of it is a float already, so nothing need be shuffled.
  const WIDE(uint) both = (WIDE(uint))(*low, *high);
  const vector u = WIDE(as_float)(both << 16), v = WIDE(as_float)(both & 0xffff0000);
  const vector first = u * c - v * s, second = u * s + v * c;
  const WIDE(uint) even = BF16_BITS(WIDE(as_uint)(first), isnan(first));
  const WIDE(uint) results = even | BF16_BITS(WIDE(as_uint)(second), isnan(second)) << 16;
  *low = results.lo, *high = results.hi;
#else
  const vector a = unpack(low), b = unpack(high);
  const vector u = READ_ADJACENT ? (vector)(a.even, b.even) : a,
               v = READ_ADJACENT ? (vector)(a.odd, b.odd) : b;
  vector first = u * c - v * s, second = u * s + v * c;
  if (WRITE_ADJACENT) {
    const vector even = first, odd = second;
    first.even = even.lo, first.odd = odd.lo, second.even = even.hi, second.odd = odd.hi;
  }
  pack(low, first), pack(high, second);
#endif
}
