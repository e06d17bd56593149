// Fitting weights: the searches for scales, a Cholesky panel, and rounding that passes errors on.
//
// The searches follow cpu/kernels/fitting.py step for step, and this file is compiled without fused
// multiply-adds, so that both devices find the same scales. A thread takes a block.

enum { TILE = 64, CANDIDATES = 16 };

#define FOR_EACH(i, count) \
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < (count); \
       i += (long long)gridDim.x * blockDim.x)
#define UNBOUNDED __uint_as_float(0x7F800000u)

// Each gives its second operand if either is NaN.
__device__ inline float larger(float a, float b) { return a > b ? a : b; }
__device__ inline float smaller(float a, float b) { return a < b ? a : b; }

__device__ inline float power_in(float x) {
  return __uint_as_float(__float_as_uint(x) & 0x7F800000u);
}

__device__ inline float whole(float x, float low, float high) {
  const float shifter = 12582912.0f;  // Adding it and taking it away rounds to a whole number.
  return (smaller(high, larger(low, x)) + shifter) - shifter;
}

__device__ inline float finite_or_zero(float x) { return fabsf(x) < UNBOUNDED ? x : 0.0f; }

struct ScaleLimits {
  float smallest_normal, to_shifter, least, most;

  __device__ float storable(float scale) const {
    const float size = smaller(most, larger(least, fabsf(scale)));
    const float shifter = larger(power_in(size), smallest_normal) * to_shifter;
    return copysignf((size + shifter) - shifter, scale);
  }
};

extern "C" __global__ void search_scales(
    const float* x, const float* importance, const float* divisors, float* scales, float* zeros,
    const long long rows, const long long length, const long long block,
    const long long importance_rows, const long long candidates, const float lowest,
    const float highest, const ScaleLimits limits) {
  const long long blocks = (length + block - 1) / block;
  FOR_EACH(i, rows * blocks) {
    const long long row = i / blocks, start = i % blocks * block;
    const long long count = block < length - start ? block : length - start;
    const float* values = x + row * length + start;
    const float* weights = importance + row % importance_rows * length + start;
    float below = 0, above = 0;
    for (long long index = 0; index < count; ++index) {
      below = smaller(finite_or_zero(values[index]), below);
      above = larger(finite_or_zero(values[index]), above);
    }
    scales[i] = 1;
    zeros[i] = 0;
    if (below == above) continue;
    // In units of a power of two near the largest value, no square leaves the range.
    const float unit = larger(power_in(larger(above, -below)), __uint_as_float(27u << 23));
    // Halved, since the inverse of the largest power would be subnormal.
    const float half_inverse = 2.0f / unit;
    below /= unit;
    above /= unit;
    const float extent = lowest == 0 ? above - below : -below > above ? below : above;
    float least = UNBOUNDED;
    for (long long candidate = 0; candidate < candidates; ++candidate) {
      float step = extent / divisors[candidate], point = 0;
      if (lowest == 0) point = whole(0.5f * highest - 0.5f * (above + below) / step, 0, highest);
      for (int round = 0; round < 2; ++round) {
        step = limits.storable(step * unit) / unit;
        const float inverse = 1.0f / step;
        float errors = 0, products = 0, squares = 0;
        for (long long index = 0; index < count; ++index) {
          const float value = finite_or_zero(values[index]) * half_inverse * 0.5f;
          const float code = whole(inverse * value, lowest - point, highest - point);
          const float error = code * step - value, weighted = code * weights[index];
          errors += error * error * weights[index];
          products += weighted * value;
          squares += weighted * code;
        }
        if (errors < least) {
          least = errors;
          scales[i] = step * unit;
          zeros[i] = point;
        }
        if (squares > 0) step = products / squares;
      }
    }
  }
}

// Only unsigned elements have offsets. Without a table, the elements are whole numbers.
extern "C" __global__ void try_grids(
    const float* x, const float* importance, const float* starts, const float* shifts,
    const float* table, float* found, long long* chosen, const long long blocks,
    const long long size, const long long entries, const long long rounds, const float lowest,
    const float highest) {
  FOR_EACH(i, blocks) {
    const float *values = x + i * size, *weights = importance + i * size;
    float least = UNBOUNDED;
    found[i] = starts[i * CANDIDATES];
    found[blocks + i] = shifts[i * CANDIDATES];
    chosen[i] = 0;
    for (int candidate = 0; candidate < CANDIDATES; ++candidate) {
      float step = starts[i * CANDIDATES + candidate], offset = shifts[i * CANDIDATES + candidate];
      for (long long round = 0; round < rounds; ++round) {
        const float inverse = step * step > 0 ? 1.0f / step : 0.0f;
        float errors = 0, sums = 0, squares = 0, products = 0, total = 0, mean = 0;
        for (long long index = 0; index < size; ++index) {
          const float value = values[index], weight = weights[index];
          const float scaled = (value - offset) * inverse;
          float code = entries ? table[0] : whole(scaled, lowest, highest);
          for (long long entry = 1; entry < entries; ++entry) {
            if (scaled > 0.5f * (table[entry - 1] + table[entry])) code = table[entry];
          }
          const float error = code * step + offset - value, weighted = code * weight;
          errors += error * error * weight;
          sums += weighted;
          products += weighted * value;
          squares += weighted * code;
          total += weight;
          mean += weight * value;
        }
        if (errors < least) {
          least = errors;
          found[i] = step;
          found[blocks + i] = offset;
          chosen[i] = candidate;
        }
        if (lowest == 0 && total > 0) {
          const float spread = squares - sums * sums / total;
          if (spread > 0) step = (products - sums * mean / total) / spread;
          offset = (mean - step * sums) / total;
        } else if (squares > 0) {
          step = products / squares;
        }
      }
    }
  }
}

// Each block factors the square at the top for itself, and each thread then solves for a row.
extern "C" __global__ void factor_panel(
    const float* panel, float* lower, const long long rows, const long long size) {
  __shared__ double square[TILE][TILE + 1];
  const int own = threadIdx.x;
  for (int column = 0; column < size; ++column) {
    double rest = 0;
    if (own >= column && own < size) {
      rest = panel[own * size + column];
      for (int k = 0; k < column; ++k) rest -= square[own][k] * square[column][k];
      if (own == column) square[own][own] = rest > 0 ? sqrt(rest) : from_bits(~(u64)0);
    }
    __syncthreads();
    if (own > column && own < size) square[own][column] = rest / square[column][column];
    __syncthreads();
  }
  FOR_EACH(row, rows) {
    float* found = lower + row * size;
    for (int column = 0; column < size; ++column) {
      if (row < size) {
        found[column] = column <= row ? (float)square[row][column] : 0.0f;
        continue;
      }
      double rest = panel[row * size + column];
      for (int k = 0; k < column; ++k) rest -= found[k] * square[column][k];
      found[column] = (float)(rest / square[column][column]);
    }
  }
}

struct Element {
  float smallest_normal, to_shifter, lowest, highest;
};

// A thread takes a column. With `down` there is one block, and each column runs a row behind the
// one before it, whose residual it needs. Any `table` has the nearest element by halves.
extern "C" __global__ void round_tile(
    float* targets, float* weights, const float* scales, const float* zeros, float* residuals,
    const float* across, const float* down, const float* carried, const float* table,
    const Element element, const long long rows, const long long width, const long long count,
    const long long first) {
  FOR_EACH(column, down ? (long long)blockDim.x : count) {
    for (long long step = 0; step < rows + (down ? count - 1 : 0); ++step) {
      const long long row = step - (down ? column : 0), place = row * width + first + column;
      if (column < count && row >= 0 && row < rows) {
        float target = targets[place], extra = carried[row * count + column], code;
        for (long long earlier = 0; earlier < row; ++earlier) {
          const float error = weights[earlier * width + first + column];
          target = fmaf(across[earlier * rows + row], error, target);
        }
        for (long long earlier = 0; down && earlier < column; ++earlier) {
          extra = fmaf(residuals[place - column + earlier], down[earlier * count + column], extra);
        }
        // The scale of a block of zeros may be subnormal, and so count as zero.
        const float wanted = target + extra, zero = zeros[place];
        const float ratio = wanted == 0 ? wanted : wanted / scales[place];
        const float scaled = fminf(fmaxf(ratio, element.lowest - zero), element.highest - zero);
        if (table) {
          code = table[(int)(2 * (scaled - element.lowest))];
        } else {
          const float power = larger(power_in(scaled), element.smallest_normal);
          const float shifter = power * element.to_shifter * 1.5f;
          code = (scaled + shifter) - shifter;
        }
        const float value = code * scales[place];
        residuals[place] = target - value;
        targets[place] = code + zero;
        weights[place] -= value;
      }
      if (down) __syncthreads();
    }
  }
}
