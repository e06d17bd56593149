// Scaled rounding, for float32 tensors laid out as (outer, length, inner). It follows bits.cuh.
// The arithmetic is float32's, done in doubles and rounded, so that subnormals survive.

__device__ inline double rounded_to(double size, int mantissa_bits, double smallest_normal) {
  const double power = from_bits(double_bits(size) & 0x7FF0000000000000ULL);
  const double step = (power > smallest_normal ? power : smallest_normal) / (1 << mantissa_bits);
  return rint(size / step) * step;
}

__device__ inline double as_single(double size) {
  return rounded_to(size, 23, 8388608.0 / TWO_TO_149);
}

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

// A `team` takes each of the `count` blocks: a warp where its values are adjacent, or one thread.
extern "C" __global__ void block_absmax(const u32* x, double* absmax, long long count,
                                        long long length, long long inner, long long block,
                                        long long team) {
  const long long parts = (length + block - 1) / block;
  const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x, member = thread % team;
  const long long stride = (long long)gridDim.x * blockDim.x / team;
  for (long long i = thread / team; i < count; i += stride) {
    const long long start = i / inner % parts * block, row = i / inner / parts;
    const long long stop = start + block < length ? start + block : length;
    u32 largest = 0;
    for (long long position = start + member; position < stop; position += team) {
      const u32 size = finite_size(x[(row * length + position) * inner + i % inner]);
      largest = size > largest ? size : largest;
    }
    if (team > 1) largest = over_warp(largest, true);
    if (member == 0) absmax[i] = from_bits(largest);
  }
}

// `row` may be null.
extern "C" __global__ void quantize(
    const u32* x, u32* y, const double* scales, long long count, long long length, long long inner,
    long long block, int mantissa_bits, double smallest_normal, double lowest, double highest,
    int signed_zero, int rescale, double* row) {
  const long long parts = (length + block - 1) / block;
  const long long stride = (long long)gridDim.x * blockDim.x;
  const double largest_single = from_bits(0x7F7FFFFFu);
  u32 largest = 0, clipped = 0;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
    const u32 bits = x[i], magnitude = bits & 0x7FFFFFFFu;
    if (magnitude > 0x7F800000u) {
      y[i] = bits;
      continue;
    }
    const long long line = i / inner;
    const double scale = scales[(line / length * parts + line % length / block) * inner + i % inner];
    const double limit = bits >> 31 ? -lowest : highest;
    double size = as_single(fmin(from_bits(magnitude) / scale, 2 * limit));
    size = rounded_to(size, mantissa_bits, smallest_normal);
    clipped += size > limit;
    size = fmin(size, limit);
    if (rescale) size = fmin(as_single(size * scale), largest_single);
    u32 result;
    convert(double_bits(size), result);
    y[i] = result || signed_zero ? result | (bits ^ magnitude) : 0u;
    largest = finite_size(bits) > largest ? magnitude : largest;
  }
  if (!row) return;
  // Atomic operations on one address take turns, so only one thread of a warp makes them.
  largest = over_warp(largest, true);
  clipped = over_warp(clipped, false);
  if (threadIdx.x % WARP) return;
  atomicMax((u64*)row + ABSMAX, double_bits(from_bits(largest)));
  if (clipped) atomicAdd(row + OVERFLOWS, (double)clipped);
  if (blockIdx.x == 0 && threadIdx.x == 0) row[COUNT] = (double)count;
}
