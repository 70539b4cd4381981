// RoPE on q and k, each [batch, seq, heads, head_dim]. A pair (u, v) becomes (u*c - v*s, u*s + v*c).
// Follows types.cl. Offsets and strides are in elements, and 64 bits wide.

typedef struct {
  long offset, batch, seq, head, channel;
} View;

typedef struct {
  View q, k, q_out, k_out;
  View table;  // by position id: `seq` steps through the rows
  long sin_offset, second_cos_offset, second_sin_offset;
  View positions;                             // `head` steps through the axes
  long frequencies_offset, pair_axis_offset;  // negative, as in `positions`: there is no such buffer
  long seq, heads, k_heads, head_dim, start, pairs;
  long read_adjacent, write_adjacent, conjugate, in_place;
} Problem;

#define ARGUMENTS                                                                                           \
  global data_bits *q, global data_bits *k, global data_bits *q_out, global data_bits *k_out,               \
      global const table_bits *cos_table, global const table_bits *sin_table, global const long *positions, \
      global const long *frequencies, global const long *pair_axis, const Problem p, const real magnitude,  \
      local float16 *scratch

#define AT(view, b, s, h) (view.offset + (b)*view.batch + (s)*view.seq + (h)*view.head)
// Heads are numbered through q and on into k.
#define INPUT(b, s, h) (h < p.heads ? q + AT(p.q, b, s, h) : k + AT(p.k, b, s, h - p.heads))
#define OUTPUT(b, s, h) (h < p.heads ? q_out + AT(p.q_out, b, s, h) : k_out + AT(p.k_out, b, s, h - p.heads))
#define POSITION(b, s, pair)             \
  (p.positions.offset < 0                \
       ? s                               \
       : positions[AT(p.positions, b, s, \
                      p.pair_axis_offset < 0 ? 0 : pair_axis[p.pair_axis_offset + pair])])
#define TABLE_INDEX(b, position, h, pair) (AT(p.table, b, position, h) + pair * p.table.channel)
#define WRITTEN(pair, second) (p.start + (p.write_adjacent ? 2 * pair + second : second * p.pairs + pair))
#define FACTOR_SOURCES cos_table, sin_table, positions, frequencies, pair_axis, magnitude
#define FACTOR_PARAMETERS                                                                               \
  global const table_bits *cos_table, global const table_bits *sin_table, global const long *positions, \
      global const long *frequencies, global const long *pair_axis, real magnitude

// A frequency is a 64-bit fraction of a turn, so the wrapping product is the exact phase at any position.
// What the fraction leaves out, which only doubles need, lies `pairs` further on.
void exact_angle(long position, global const long *frequency, long pairs, real *c, real *s) {
  const ulong product = (ulong)position * (ulong)frequency[0];
#ifdef DOUBLE
  *s = sincos((as_long(product) + position * as_double(frequency[pairs])) * (M_PI / 0x1p63), c);
#else
  const uint phase = product >> 32;
  // To the nearest half turn, which only flips signs. Taylor's series does the rest to 6e-8.
  const float x = (as_int(phase << 1) >> 1) * (M_PI_F / 0x1p31f), xx = x * x;
  const float sign = (phase + 0x40000000u) >> 31 ? -1.0f : 1.0f;
  *s = sign * x *
       (1 + xx * (-1 / 6.0f +
                  xx * (1 / 120.0f + xx * (-1 / 5040.0f + xx * (1 / 362880.0f - xx * (1 / 39916800.0f))))));
  *c = sign * (1 + xx * (-1 / 2.0f +
                         xx * (1 / 24.0f +
                               xx * (-1 / 720.0f + xx * (1 / 40320.0f + xx * (-1 / 3628800.0f +
                                                                              xx * (1 / 479001600.0f)))))));
#endif
}

// Pair j of a span, with factors from any source.
void turned_pair(FACTOR_PARAMETERS, const Problem p, local const real *span, long b, long s, long h, long j,
                 real *first, real *second) {
  real c1, s1, c2, s2;
  if (p.frequencies_offset >= 0) {
    exact_angle(POSITION(b, s, j), frequencies + p.frequencies_offset + j, p.pairs, &c1, &s1);
    c2 = c1 *= magnitude, s2 = s1 *= magnitude;
  } else {
    const long i = TABLE_INDEX(b, POSITION(b, s, j), h, j);
    c1 = load_table(cos_table + i), s1 = load_table(sin_table + p.sin_offset + i);
    c2 = load_table(cos_table + p.second_cos_offset + i);
    s2 = load_table(sin_table + p.second_sin_offset + i);
  }
  if (p.conjugate) s1 = -s1, s2 = -s2;
  const real u = span[p.read_adjacent ? 2 * j : j], v = span[p.read_adjacent ? 2 * j + 1 : p.pairs + j];
  *first = u * c1 - v * s1, *second = u * s2 + v * c2;
}

// Any strides and any source of factors. One work-group a head; `shared` holds its span.
kernel void rope_general(ARGUMENTS) {
  local real *shared = (local real *)scratch;
  const long all_heads = p.heads + p.k_heads, token = get_group_id(0) / all_heads;
  const long b = token / p.seq, s = token % p.seq, h = get_group_id(0) % all_heads;
  global const data_bits *x = INPUT(b, s, h);
  global data_bits *y = OUTPUT(b, s, h);
  const long x_step = h < p.heads ? p.q.channel : p.k.channel;
  const long y_step = h < p.heads ? p.q_out.channel : p.k_out.channel;
  for (long i = get_local_id(0); i < p.head_dim; i += get_local_size(0)) {
    if (i >= p.start && i < p.start + 2 * p.pairs)
      shared[i - p.start] = load(x + i * x_step);
    else if (!p.in_place)
      y[i * y_step] = x[i * x_step];
  }
  // In place, a pair may be written where another is read.
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  for (long j = get_local_id(0); j < p.pairs; j += get_local_size(0)) {
    real first, second;
    turned_pair(FACTOR_SOURCES, p, shared, b, s, h < p.heads ? h : h - p.heads, j, &first, &second);
    store(y + WRITTEN(j, 0) * y_step, first);
    store(y + WRITTEN(j, 1) * y_step, second);
  }
}
