// Storage types for OpenCL C 1.2, with no extension for 16 bits.
// Built with -DDATA=<type> -DTABLE=<type>, each one of f16, bf16, f32 and f64, and -DDOUBLE with f64.

#define JOINED(a, b) a##b
#define JOIN(a, b) JOINED(a, b)

#ifdef DOUBLE
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double real;
#else
typedef float real;
#endif

#define bits_f16 ushort
#define bits_bf16 ushort
#define bits_f32 uint
#define bits_f64 ulong
typedef JOIN(bits_, DATA) data_bits;
typedef JOIN(bits_, TABLE) table_bits;

// Round to nearest even, on scalars and vectors alike. A NaN could carry into the sign, so it is replaced.
#define BF16_BITS(bits, nan) (select(bits + 0x7fff + (bits >> 16 & 1), bits | 0x400000, nan) >> 16)

#define load_f16(p) vload_half(0, (global const half*)(p))
#define load_bf16(p) as_float((uint) * (p) << 16)
#define load_f32(p) as_float(*(p))
#define load_f64(p) as_double(*(p))
#define store_f16(p, x) vstore_half_rte(x, 0, (global half*)(p))
#define store_bf16(p, x) (*(p) = BF16_BITS(as_uint(x), isnan(x)))
#define store_f32(p, x) (*(p) = as_uint(x))
#define store_f64(p, x) (*(p) = as_ulong(x))
#define load JOIN(load_, DATA)
#define store JOIN(store_, DATA)
#define load_table JOIN(load_, TABLE)

#ifndef DOUBLE
// 16 bytes at a time. They move as uint4, which every compiler keeps as one access.
#define is_bf16_bf16 1
#define width_f16 8
#define width_bf16 8
#define width_f32 4
#define WIDTH JOIN(width_, DATA)
typedef JOIN(float, WIDTH) vector;
float8 unpack_f16(uint4 raw) { return vloada_half8(0, (private const half*)&raw); }
float8 unpack_bf16(uint4 raw) { return as_float8(convert_uint8(as_ushort8(raw)) << 16); }
float4 unpack_f32(uint4 raw) { return as_float4(raw); }
uint4 pack_f16(float8 x) {
  uint4 raw;
  vstorea_half8_rte(x, 0, (private half*)&raw);
  return raw;
}
uint4 pack_bf16(float8 x) { return as_uint4(convert_ushort8(BF16_BITS(as_uint8(x), isnan(x)))); }
uint4 pack_f32(float4 x) { return as_uint4(x); }
#define unpack JOIN(unpack_, DATA)
#define pack JOIN(pack_, DATA)

// WIDTH / 2 consecutive entries of an aligned table.
#define load_run_f16(p) vloada_half4(0, (global const half*)(p))
#define load_run_bf16(p) as_float4(convert_uint4(*(global const ushort4*)(p)) << 16)
#if WIDTH == 8
#define load_run_f32(p) (*(global const float4*)(p))
#else
#define load_run_f32(p) (*(global const float2*)(p))
#endif
#define load_run JOIN(load_run_, TABLE)
#endif
