// One work-item turns one pair of float32 channels. A view is (offset, batch, seq, head, channel), in elements.
long at(long8 view, long batch, long token, long head, long channel) {
    return view.s0 + batch * view.s1 + token * view.s2 + head * view.s3 + channel * view.s4;
}

kernel void rope(global const float *x, long8 from, global float *out, long8 to,
                 global const float *cos_table, long cos_start, global const float *sin_table, long sin_start,
                 long items, long seq, long heads, long pairs, long adjacent) {
    long item = get_global_id(0);
    if (item >= items) return;
    long pair = item % pairs, head = item / pairs % heads, row = item / pairs / heads;
    long batch = row / seq, token = row % seq;
    long first = adjacent ? 2 * pair : pair, second = adjacent ? first + 1 : first + pairs;
    long entry = token * pairs + pair;
    float c = cos_table[cos_start + entry], s = sin_table[sin_start + entry];
    long source = at(from, batch, token, head, 0);
    float u = x[source + first * from.s4], v = x[source + second * from.s4];
    out[at(to, batch, token, head, first)] = u * c - v * s;
    out[at(to, batch, token, head, second)] = u * s + v * c;
}
