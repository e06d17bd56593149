// A formula, its rounding and its statistics in one kernel. It follows meter.cuh.
// Adjacent threads take adjacent values of the result.

struct Operand {
  const void* values;
  long long kind, rank;
  long long axes[MAX_RANK][2];  // The length and the stride of each, the innermost first.

  __device__ u32 bits(Index i) const {
    long long place = 0;
#pragma unroll
    for (int axis = 0; axis < MAX_RANK; ++axis) {
      if (axis == rank - 1) {
        place += (long long)i * axes[axis][1];
      } else if (axis < rank) {
        const Index outer = i / (Index)axes[axis][0];
        place += (long long)(i - outer * (Index)axes[axis][0]) * axes[axis][1];
        i = outer;
      }
    }
    return load_bits(values, kind, place);
  }

  __device__ float operator[](Index i) const { return values ? __uint_as_float(bits(i)) : 0; }
};

#define FORMULA_KERNEL(name) \
  extern "C" __global__ void __launch_bounds__(THREADS) name( \
      const Request request, const Operand first, const Operand second, const Operand third, \
      const Operand fourth, const float constant, const long long variant, const long long length)

// `variant` is the formula's position. That of a copy is 0, and no float operation touches it.
FORMULA_KERNEL(pointwise) {
  Meter meter(request);
  FOR_EACH(i, request.count) {
    u32 bits = first.bits(i);
    if (variant) {
      const float a = __uint_as_float(bits), b = second[i], c = third[i], d = fourth[i];
      float y = a;
      switch (variant) { CASES }
      bits = __float_as_uint(y);
    }
    meter.put(i, bits);
  }
  meter.finish();
}

// The threads that share a row: a warp, or for long rows the whole block.
struct Team {
  const Index size, member, first_row, row_step;

  __device__ explicit Team(long long threads)
      : size(threads),
        member(threadIdx.x % size),
        first_row(((Index)blockIdx.x * THREADS + threadIdx.x) / size),
        row_step((Index)gridDim.x * (THREADS / size)) {}

  __device__ float reduce(float value, bool largest) const {
    for (int flip = WARP / 2; flip; flip /= 2) {
      const float other = __shfl_xor_sync(0xFFFFFFFFu, value, flip);
      value = largest ? fmaxf(value, other) : value + other;
    }
    if (size == WARP) return value;
    __shared__ float of_warps[THREADS / WARP];
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < THREADS / WARP; ++warp) {
      value = largest ? fmaxf(value, of_warps[warp]) : value + of_warps[warp];
    }
    return value;
  }
};

// In both, `variant` is the size of a team. A row's later readings come from the cache.
#define FOR_ROWS(row) \
  for (Index row = team.first_row; row < (Index)(request.count / length); row += team.row_step)
#define FOR_ROW(i, row) \
  for (Index i = row * (Index)length + team.member; i < (row + 1) * (Index)length; i += team.size)

FORMULA_KERNEL(softmax) {
  Meter meter(request);
  const Team team(variant);
  FOR_ROWS(row) {
    // The peak skips a NaN, which reaches the whole row through the total.
    float peak = __uint_as_float(0xFF800000u), total = 0;
    FOR_ROW(i, row) peak = fmaxf(peak, first[i]);
    peak = team.reduce(peak, true);
    FOR_ROW(i, row) total += expf(first[i] - peak);
    total = team.reduce(total, false);
    FOR_ROW(i, row) meter.put(i, __float_as_uint(expf(first[i] - peak) / total));
  }
  meter.finish();
}

FORMULA_KERNEL(layer_norm) {
  Meter meter(request);
  const Team team(variant);
  FOR_ROWS(row) {
    float total = 0, squares = 0;
    FOR_ROW(i, row) total += first[i];
    const float mean = team.reduce(total, false) / length;
    FOR_ROW(i, row) squares += (first[i] - mean) * (first[i] - mean);
    const float spread = sqrtf(team.reduce(squares, false) / length + constant);
    FOR_ROW(i, row) {
      const float y = (first[i] - mean) / spread * second[i];
      meter.put(i, __float_as_uint(third.values ? y + third[i] : y));
    }
  }
  meter.finish();
}
