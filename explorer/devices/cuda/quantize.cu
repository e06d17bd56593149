// Scaled rounding, for tensors laid out as (outer, length, inner). It follows bits.cuh.
// The arithmetic is float32's, done in doubles and rounded, so that subnormals survive.

#define SMALLEST_SINGLE (8388608.0 / TWO_TO_149)  // The smallest that is normal.

// The magnitudes of a float format, or of an element.
struct Grid {
  long long mantissa_bits;
  double smallest_normal, max;
};

// Where a block's scale comes from. The last four derive it from the block's absmax.
enum Rule { FIXED, GIVEN, RATIO, POWER, POWER_UP, TWO_LEVELS };

struct Scaling {
  long long rule;
  double fixed, fixed_zero;
  const double *of_blocks, *zeros, *tensor_absmax;  // `zeros` may be null.
};

__device__ inline double power_in(double size) {
  return from_bits(double_bits(size) & 0x7FF0000000000000ULL);
}

// The shifter's last bit is worth one step, so the sum rounds to nearest even.
__device__ inline double rounded_to(double size, long long mantissa_bits, double smallest_normal) {
  const double shifter =
      fmax(power_in(size), smallest_normal) * (double)(1ULL << (52 - mantissa_bits));
  return (size + shifter) - shifter;
}

__device__ inline double as_single(double size) { return rounded_to(size, 23, SMALLEST_SINGLE); }

__device__ inline u32 finite_size(u32 bits) {
  return (bits & 0x7FFFFFFFu) < 0x7F800000u ? bits & 0x7FFFFFFFu : 0u;
}

// Every thread of a warp must call it.
__device__ inline u32 over_warp(u32 value, bool largest) {
  for (int flip = WARP / 2; flip; flip /= 2) {
    const u32 other = __shfl_xor_sync(0xFFFFFFFFu, value, flip);
    value = largest ? (other > value ? other : value) : value + other;
  }
  return value;
}

// Atomic operations on one address take turns, so only one thread of a warp makes them.
__device__ inline void raise_to_largest(double* cell, u32 size) {
  size = over_warp(size, true);
  if (threadIdx.x % WARP == 0) atomicMax((u64*)cell, double_bits(from_bits(size)));
}

// A `team` takes each of the `count` blocks: a warp where its values are adjacent, or one thread.
// `tensor_absmax` is null, or points to a zero.
extern "C" __global__ void block_absmax(const void* x, long long kind, double* absmax,
                                        double* tensor_absmax, long long count, long long length,
                                        long long inner, long long block, long long team) {
  const long long parts = (length + block - 1) / block;
  const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x, member = thread % team;
  const long long stride = (long long)gridDim.x * blockDim.x / team;
  u32 overall = 0;
  for (long long i = thread / team; i < count; i += stride) {
    const long long start = i / inner % parts * block, row = i / inner / parts;
    const long long stop = start + block < length ? start + block : length;
    u32 largest = 0;
    for (long long position = start + member; position < stop; position += team) {
      const long long place = (row * length + position) * inner + i % inner;
      const u32 size = finite_size(load_bits(x, kind, place));
      largest = size > largest ? size : largest;
    }
    if (team > 1) largest = over_warp(largest, true);
    if (member == 0) absmax[i] = from_bits(largest);
    overall = largest > overall ? largest : overall;
  }
  if (tensor_absmax) raise_to_largest(tensor_absmax, overall);
}

// These three are the rules of quantize/scales.py, and must give the same bits.
__device__ inline double ratio(double absmax, double max) {
  return absmax > 0 ? as_single(fmax(absmax / max, SMALLEST_SINGLE)) : 1.0;
}

__device__ inline double second_scale(const Scaling& scaling, double max) {
  if (scaling.rule != TWO_LEVELS) return 1.0;
  return fmax(ratio(*scaling.tensor_absmax, max * 448), SMALLEST_SINGLE * 512);
}

__device__ inline double scale_of(const Scaling& scaling, long long block, double max,
                                  double second) {
  const double found = scaling.of_blocks[block];
  if (scaling.rule == GIVEN) return found;
  if (scaling.rule == RATIO) return ratio(found, max);
  if (scaling.rule != TWO_LEVELS) {
    const double down = power_in(found) / power_in(max);
    const bool doubled = scaling.rule == POWER_UP && found > down * max;
    return fmax(doubled ? 2 * down : down, SMALLEST_SINGLE / 2);
  }
  const double wanted = fmin(fmax(found / as_single(max * second), 1.0 / 512), 448.0);
  return as_single(rounded_to(as_single(wanted), 3, 1.0 / 64) * second);  // In E4M3.
}

__device__ inline void store_bits(void* values, long long kind, long long place, u32 bits) {
  if (kind == SINGLE) ((u32*)values)[place] = bits;
  else ((u16*)values)[place] = kind == HALF ? Half::pack(bits) : Brain::pack(bits);
}

// The result is rounded to `target`, where it saturates. `row` may be null.
extern "C" __global__ void quantize(const void* x, long long x_kind, void* y, long long y_kind,
                                    long long count, long long length, long long inner,
                                    long long block, const Scaling scaling, const Grid element,
                                    const Grid target, double lowest, int signed_zero, int rescale,
                                    double* row) {
  const long long parts = (length + block - 1) / block;
  const long long stride = (long long)gridDim.x * blockDim.x;
  const double second = second_scale(scaling, element.max);
  u32 largest = 0, clipped = 0;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
    const u32 bits = load_bits(x, x_kind, i), magnitude = bits & 0x7FFFFFFFu;
    if (magnitude > 0x7F800000u) {
      store_bits(y, y_kind, i, bits);
      continue;
    }
    double scale = scaling.fixed, zero = scaling.fixed_zero;
    if (scaling.rule != FIXED) {
      const long long line = i / inner, part = line / length * parts + line % length / block;
      scale = scale_of(scaling, part * inner + i % inner, element.max, second);
      if (scaling.zeros) zero = scaling.zeros[part * inner + i % inner];
    }
    const u32 scaled_sign = (bits ^ magnitude) ^ (scale < 0 ? 0x80000000u : 0u);
    const double limit = scaled_sign ? zero - lowest : element.max - zero;
    scale = fabs(scale);
    double size = as_single(fmin(from_bits(magnitude) / scale, 2 * element.max - lowest));
    size = rounded_to(size, element.mantissa_bits, element.smallest_normal);
    clipped += size > limit;
    size = fmin(size, limit);
    if (rescale) size = as_single(size * scale);
    // An integer's zero has no sign, but a value that only the target rounds to zero keeps its own.
    const u32 sign = size > 0 || signed_zero ? (rescale ? bits ^ magnitude : scaled_sign) : 0u;
    size = fmin(rounded_to(size, target.mantissa_bits, target.smallest_normal), target.max);
    u32 result;
    convert(double_bits(size), result);
    store_bits(y, y_kind, i, result | sign);
    largest = finite_size(bits) > largest ? magnitude : largest;
  }
  if (!row) return;
  raise_to_largest(row + ABSMAX, largest);
  clipped = over_warp(clipped, false);
  if (threadIdx.x % WARP) return;
  if (clipped) atomicAdd(row + OVERFLOWS, (double)clipped);
  if (blockIdx.x == 0 && threadIdx.x == 0) row[COUNT] = (double)count;
}

// Packed codes are a stream of `width` bits each, the first in the lowest. `places` has the code of
// each value of a byte. A thread packs eight, which fill whole bytes.
extern "C" __global__ void pack(const unsigned char* bytes, const unsigned char* places,
                                long long count, long long width, unsigned char* codes) {
  const long long stride = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; 8 * i < count; i += stride) {
    u64 word = 0;
    for (int at = 0; at < 8 && 8 * i + at < count; ++at) {
      word |= (u64)places[bytes[8 * i + at]] << at * width;
    }
    for (int at = 0; at < width; ++at) codes[i * width + at] = (unsigned char)(word >> 8 * at);
  }
}

// A float of each block, or else one for all.
struct OfBlocks {
  const void* values;
  long long kind;
  double otherwise;

  __device__ double operator[](long long block) const {
    return values ? from_bits(load_bits(values, kind, block)) : otherwise;
  }
};

__device__ inline double signed_single(double value) {
  return copysign(as_single(fmin(fabs(value), 1e39)), value);
}

// Gives (table[code] - zero) * scale + offset, rounded to `target`.
extern "C" __global__ void unpack(const unsigned char* codes, long long width, const u32* table,
                                  const OfBlocks scales, const OfBlocks zeros,
                                  const OfBlocks offsets, void* y, long long y_kind,
                                  long long count, long long length, long long inner,
                                  long long block, const Grid target) {
  const long long parts = (length + block - 1) / block;
  const long long stride = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
    const long long first = i * width / 8, last = (i * width + width - 1) / 8;
    const u32 pair = codes[first] | (u32)codes[last] << 8;
    const u32 element = table[pair >> i * width % 8 & ((1u << width) - 1)];
    if ((element & 0x7FFFFFFFu) > 0x7F800000u) {
      store_bits(y, y_kind, i, element);
      continue;
    }
    const long long line = i / inner;
    const long long own = (line / length * parts + line % length / block) * inner + i % inner;
    double value = signed_single(from_bits(element) - zeros[own]);
    value = signed_single(signed_single(value * scales[own]) + offsets[own]);
    const double size = rounded_to(fabs(value), target.mantissa_bits, target.smallest_normal);
    u32 result;
    convert(double_bits(copysign(fmin(size, target.max), value)), result);
    store_bits(y, y_kind, i, result);
  }
}
