// Vectors of WIDTH elements, for -DWIDTH=16, 8, 4, 2 or 1. Follows types.cl.

// A run is half a vector, and a run of one element is a scalar.
#if WIDTH == 16
#define WIDE(name) name##16
#define RUN(name) name##8
#elif WIDTH == 8
#define WIDE(name) name##8
#define RUN(name) name##4
#elif WIDTH == 4
#define WIDE(name) name##4
#define RUN(name) name##2
#elif WIDTH == 2
#define WIDE(name) name##2
#define RUN(name) name
#endif
#define RUN_LENGTH ((WIDTH + 1) / 2)

#if WIDTH == 1
typedef data_bits words;
typedef float vector;
#define vector_of(array) array[0]
#define unpack_f16(raw) vload_half(0, (private const half*)(raw))
#define unpack_bf16 load_bf16
#define unpack_f32 load_f32
#define pack_f16(raw, x) vstore_half_rte(x, 0, (private half*)(raw))
#define pack_bf16 store_bf16
#define pack_f32 store_f32
#else
// Data moves as 32-bit words, which every compiler keeps as one access.
#define words_f16 RUN(uint)
#define words_bf16 RUN(uint)
#define words_f32 WIDE(uint)
typedef JOIN(words_, DATA) words;
typedef WIDE(float) vector;
#define vector_of(array) WIDE(vload)(0, array)
#define unpack_f16(raw) WIDE(vloada_half)(0, (private const half*)(raw))
#define unpack_bf16(raw) WIDE(as_float)(WIDE(convert_uint)(WIDE(as_ushort)(*(raw))) << 16)
#define unpack_f32(raw) WIDE(as_float)(*(raw))
#define pack_f16(raw, x) JOIN(WIDE(vstorea_half), _rte)(x, 0, (private half*)(raw))
#define pack_bf16(raw, x) (*(raw) = RUN(as_uint)(WIDE(convert_ushort)(BF16_BITS(WIDE(as_uint)(x), isnan(x)))))
#define pack_f32(raw, x) (*(raw) = WIDE(as_uint)(x))
#endif
#define unpack JOIN(unpack_, DATA)
#define pack JOIN(pack_, DATA)

// A run of a table.
#if WIDTH == 2
#define load_run load_table
#else
#define load_run JOIN(load_run_, TABLE)
#endif
#if ALIGNED
#define run_at(type, p) (*(global const RUN(type)*)(p))
#define load_run_f16(p) RUN(vloada_half)(0, (global const half*)(p))
#else
#define run_at(type, p) RUN(vload)(0, p)
#define load_run_f16(p) RUN(vload_half)(0, (global const half*)(p))
#endif
#define load_run_bf16(p) RUN(as_float)(RUN(convert_uint)(run_at(ushort, p)) << 16)
#define load_run_f32(p) RUN(as_float)(run_at(uint, p))
