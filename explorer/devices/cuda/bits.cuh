// The bits of each float format, for the kernels that follow this file.
//
// CuPy compiles with -ftz=true, which flushes float32 subnormals in any float operation, so
// values are converted and rounded as integers.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

enum { WARP = 32 };

#define TWO_TO_149 ((double)(1ULL << 50) * (double)(1ULL << 50) * (double)(1ULL << 49))
#define TWO_TO_24 16777216.0f

__device__ inline u64 double_bits(double value) { return (u64)__double_as_longlong(value); }
__device__ inline double from_bits(u64 bits) { return __longlong_as_double((long long)bits); }

__device__ inline double from_bits(u32 bits) {
  if (bits & 0x7F800000u) return (double)__uint_as_float(bits);
  const double size = (double)(bits & 0x7FFFFFu) / TWO_TO_149;
  return bits >> 31 ? -size : size;
}

// Each `convert` is exact: a value is narrowed only after it has been rounded.
__device__ inline void convert(u32 from, u32& to) { to = from; }
__device__ inline void convert(u64 from, u64& to) { to = from; }
__device__ inline void convert(u32 from, u64& to) { to = double_bits(from_bits(from)); }
__device__ inline void convert(u64 from, u32& to) {
  const double size = fabs(from_bits(from));
  to = size * TWO_TO_149 < 8388608.0 ? (u32)(size * TWO_TO_149) : __float_as_uint((float)size);
  to = (to & 0x7FFFFFFFu) | (u32)(from >> 63) << 31;
}

// `unpack` and `pack` go between a format's own bits and those of float32 or float64.
struct Double {
  typedef u64 Stored;
  typedef u64 Bits;
  enum { MANTISSA = 52, BIAS = 1023 };
  __device__ static Bits unpack(Stored stored) { return stored; }
  __device__ static Stored pack(Bits bits) { return bits; }
};

struct Single {
  typedef u32 Stored;
  typedef u32 Bits;
  enum { MANTISSA = 23, BIAS = 127 };
  __device__ static Bits unpack(Stored stored) { return stored; }
  __device__ static Stored pack(Bits bits) { return bits; }
};

struct Brain {
  typedef u16 Stored;
  typedef u32 Bits;
  enum { MANTISSA = 7, BIAS = 127 };
  __device__ static Bits unpack(Stored stored) { return (u32)stored << 16; }
  __device__ static Stored pack(Bits bits) {
    return (u16)(bits >> 16 | ((bits & 0x7FFFFFFFu) > 0x7F800000u ? 0x40u : 0u));
  }
};

struct Half {
  typedef u16 Stored;
  typedef u32 Bits;
  enum { MANTISSA = 10, BIAS = 15 };
  __device__ static Bits unpack(Stored stored) {
    const u32 sign = (u32)(stored & 0x8000u) << 16, size = stored & 0x7FFFu;
    if (size < 0x400u) return sign | __float_as_uint((float)size / TWO_TO_24);
    return sign | ((size << 13) + (size < 0x7C00u ? 0x38000000u : 0x70000000u));
  }
  __device__ static Stored pack(Bits bits) {
    const u32 sign = bits >> 16 & 0x8000u, size = bits & 0x7FFFFFFFu;
    if (size >= 0x7F800000u) return (u16)(sign | (size == 0x7F800000u ? 0x7C00u : 0x7E00u));
    if (size < 0x38800000u) return (u16)(sign | (u32)(__uint_as_float(size) * TWO_TO_24));
    return (u16)(sign | (size - 0x38000000u) >> 13);
  }
};

// The columns of a row of Statistics.
enum { ABSMAX, OVERFLOWS, UNDERFLOWS, INFINITIES, NANS, BROKEN, ERROR, NORM, SCALE, COUNT };

// Reads a float of at most 32 bits. Its type is an argument, so that fewer kernels are compiled.
enum Kind { SINGLE, HALF, BRAIN };

__device__ inline u32 load_bits(const void* values, long long kind, u64 place) {
  if (kind == SINGLE) return ((const u32*)values)[place];
  const u16 stored = ((const u16*)values)[place];
  return kind == HALF ? Half::unpack(stored) : Brain::unpack(stored);
}

__device__ inline float load(const void* values, long long kind, u64 place) {
  return __uint_as_float(load_bits(values, kind, place));
}

// Unlike fmaxf and fminf, they pass a NaN on.
__device__ inline float at_least(float x, float low) { return x < low || low != low ? low : x; }
__device__ inline float at_most(float x, float high) { return x > high || high != high ? high : x; }
