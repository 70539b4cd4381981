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
