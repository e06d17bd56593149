// All that is measured of a row of logits, by one block. It follows bits.cuh.
// cpu/kernels/scores.py has the same formulas.

enum { THREADS = 256, FIGURES = 8 };
enum Way { SUM, LARGEST };

// Every thread of the block must call it, and all get the result. The order is fixed.
__device__ inline double over_block(double value, Way way) {
  __shared__ double of_threads[THREADS], of_lanes[WARP];
  of_threads[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < WARP) {
    for (int other = threadIdx.x + WARP; other < THREADS; other += WARP) {
      value = way == SUM ? value + of_threads[other] : fmax(value, of_threads[other]);
    }
    of_lanes[threadIdx.x] = value;
  }
  __syncthreads();
  value = of_lanes[0];
  for (int lane = 1; lane < WARP; ++lane) {
    value = way == SUM ? value + of_lanes[lane] : fmax(value, of_lanes[lane]);
  }
  return value;
}

extern "C" __global__ void __launch_bounds__(THREADS) compare_scores(
    const void* y, long long y_kind, const void* reference, long long reference_kind,
    long long rows, long long length, double lowest, double* found) {
  const double infinity = from_bits(0x7F800000u);
  for (long long row = blockIdx.x; row < rows; row += gridDim.x) {
    double our_peak = -infinity, their_peak = -infinity, count = 0, mean_error = 0, mean = 0;
    for (long long i = threadIdx.x; i < length; i += THREADS) {
      const double ours = from_bits(load_bits(y, y_kind, row * length + i));
      const double theirs = from_bits(load_bits(reference, reference_kind, row * length + i));
      our_peak = fmax(our_peak, ours);
      their_peak = fmax(their_peak, theirs);
      if (theirs > lowest) {
        count += 1;
        mean_error += ours - theirs;
        mean += theirs;
      }
    }
    our_peak = over_block(our_peak, LARGEST);
    their_peak = over_block(their_peak, LARGEST);
    count = over_block(count, SUM);
    mean_error = over_block(mean_error, SUM) / fmax(count, 1.0);
    mean = over_block(mean, SUM) / fmax(count, 1.0);

    // The places of the peaks are negated, so that the largest is the first.
    double errors = 0, squares = 0, excess = 0, mass = 0, gaps = 0;
    double our_top = -infinity, their_top = -infinity;
    for (long long i = threadIdx.x; i < length; i += THREADS) {
      const double ours = from_bits(load_bits(y, y_kind, row * length + i));
      const double theirs = from_bits(load_bits(reference, reference_kind, row * length + i));
      if (theirs > lowest) {
        errors += (ours - theirs - mean_error) * (ours - theirs - mean_error);
        squares += (theirs - mean) * (theirs - mean);
      }
      const double log_q = ours - our_peak, log_p = theirs - their_peak, p = exp(log_p);
      excess += log_q == log_p ? 0 : exp(log_q) - p;
      mass += p;
      if (!(log_p < -700)) gaps += p * (log_p - log_q);
      if (ours == our_peak) our_top = fmax(our_top, (double)-i);
      if (theirs == their_peak) their_top = fmax(their_top, (double)-i);
    }
    errors = over_block(errors, SUM);
    squares = over_block(squares, SUM);
    excess = over_block(excess, SUM);
    mass = over_block(mass, SUM);
    gaps = over_block(gaps, SUM);
    our_top = over_block(our_top, LARGEST);
    their_top = over_block(their_top, LARGEST);
    if (threadIdx.x) continue;
    double* const figures = found + row * FIGURES;
    figures[0] = errors + count * mean_error * mean_error;
    figures[1] = count < length && lowest == -infinity ? infinity : squares + count * mean * mean;
    figures[2] = errors;
    figures[3] = squares;
    figures[4] = gaps / mass + log1p(excess / mass);
    figures[5] = our_peak + log(mass + excess);
    figures[6] = -our_top;
    figures[7] = -their_top;
  }
}
