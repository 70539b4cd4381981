// One tensor's way through a chain: norm, rotation, fp8 and the paged store. Follows rope.cl.
// The tensor is the Problem's q, with any strides. For v, there are no pairs and no norm.

typedef struct {
  long weight_offset, scale_offset, slots_offset;  // negative: the chain has no such buffer
  long group;                                      // the heads that share a norm, or 0 if there is none
  long page, capacity, multiplies;
} Stages;

// The bits of float8_e4m3fn: rounded to nearest even, and saturated.
uchar to_fp8(real x) {
  const real size = fmin(fabs(x), (real)448);
  const int exponent = size < (real)0x1p-6f ? -6 : ilogb(size);
  // Counted in units of the last place, a significand that rounds up carries into the exponent.
  const int code = 8 * (exponent + 6) + (int)rint(ldexp(size, 3 - exponent));
  return (isnan(x) ? 0x7f : code) | (signbit(x) ? 0x80 : 0);
}

void put(global data_bits* out, long at, real value, global const float* scale, const Stages c) {
  if (c.scale_offset < 0)
    store(out + at, value);
  else
    ((global uchar*)out)[at] =
        to_fp8(c.multiplies ? value * scale[c.scale_offset] : value / scale[c.scale_offset]);
}

// A work-group takes the heads that share a norm. `shared` holds a span, or each work-item's sum.
kernel void rope_chain(ARGUMENTS, global const data_bits* weight, global const float* scale,
                       global const long* slots, const Stages c, const real eps, const real norm_offset) {
  local real* shared = (local real*)scratch;
  const long item = get_local_id(0), items = get_local_size(0), heads = max(c.group, 1L);
  const long token = get_group_id(0) * heads / p.heads, first = get_group_id(0) * heads % p.heads;
  const long b = token / p.seq, s = token % p.seq;
  const long slot = c.slots_offset < 0 ? 0 : slots[c.slots_offset + token];
  const bool kept = c.slots_offset < 0 || (slot >= 0 && slot < c.capacity);

  real sum = 0;
  for (long n = item; n < c.group * p.head_dim; n += items) {
    const real value = load(q + AT(p.q, b, s, first + n / p.head_dim) + n % p.head_dim * p.q.channel);
    sum += value * value;
  }
  shared[item] = sum, sum = 0;
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  for (long n = 0; n < items; ++n) sum += shared[n];
  const real gain = c.group ? rsqrt(sum / (c.group * p.head_dim) + eps) : 1;

  for (long h = first; h < first + heads; ++h) {
    global const data_bits* x = q + AT(p.q, b, s, h);
    const long y = c.slots_offset < 0 ? AT(p.q_out, b, s, h) : AT(p.q_out, slot / c.page, slot % c.page, h);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (long i = item; kept && i < p.head_dim; i += items) {
      real value = load(x + i * p.q.channel) * gain;
      if (c.weight_offset >= 0)
        value *= load(weight + c.weight_offset + (h - first) * p.head_dim + i) + norm_offset;
      if (i >= p.start && i < p.start + 2 * p.pairs)
        shared[i - p.start] = value;
      else if (c.group || c.scale_offset >= 0)
        put(q_out, y + i * p.q_out.channel, value, scale, c);
      else
        q_out[y + i * p.q_out.channel] = x[i * p.q.channel];
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    for (long j = item; kept && j < p.pairs; j += items) {
      real one, other;
      turned_pair(FACTOR_SOURCES, p, shared, b, s, h, j, &one, &other);
      put(q_out, y + WRITTEN(j, 0) * p.q_out.channel, one, scale, c);
      put(q_out, y + WRITTEN(j, 1) * p.q_out.channel, other, scale, c);
    }
  }
}
