// Rounding and statistics, as the end of any kernel. The host defines Source, Reference and Target,
// each one of the structs in bits.cuh; Wide, which is Double if Source or Target is and else
// Single; the MANTISSA and BIAS of the format, which Target holds; and Index, for a tensor's places.

TYPES

typedef Wide::Bits Bits;

// Rounds a finite magnitude to the format's precision, to nearest even, with no upper limit.
__device__ inline Bits round_size(Bits size) {
  const int exponent = (int)(size >> Wide::MANTISSA);
  const int below_normal = (int)Wide::BIAS - (int)BIAS + 1 - (exponent ? exponent : 1);
  const int dropped = (int)Wide::MANTISSA - (int)MANTISSA
                      + (below_normal > 0 ? below_normal : 0);
  if (dropped == 0) return size;
  if (dropped > Wide::MANTISSA + 1) return 0;
  const Bits base = exponent ? (Bits)(exponent - 1) << Wide::MANTISSA : 0;
  Bits digits = size - base;
  digits += ((Bits)1 << (dropped - 1)) - 1 + (digits >> dropped & 1);
  digits = digits >> dropped << dropped;
  return digits ? base + digits : 0;
}

// Blocks leave their sums here, for the last of them to add in order: atomic additions would
// give other last bits in each run.
struct Workspace {
  double sums[2][MAX_BLOCKS];
  u32 finished;
};

// `row`, `reference` and `keep` may be null. `span` values in a row share one flag of `keep`.
struct Request {
  Target::Stored* target;
  long long count;
  double limit;
  long long saturate;
  double* row;
  const Reference::Stored* reference;
  const bool* keep;
  long long span;
  double mask_floor, scale;
  Workspace* workspace;
};

static_assert((int)THREADS / (int)WARP == (int)SCALE, "over_block gives each field a warp");

// Gives thread f of the block the total of field f, or for ABSMAX the largest.
__device__ inline double over_block(const double (&mine)[SCALE]) {
  __shared__ double partial[SCALE][THREADS + 1];  // The padding spreads rows over the banks.
  for (int field = 0; field < SCALE; ++field) partial[field][threadIdx.x] = mine[field];
  __syncthreads();
  // There are as many warps as fields, and each first shortens its own to a warp's width.
  const int own = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  double total = 0;
  for (int thread = lane; thread < THREADS; thread += WARP) {
    total = own == ABSMAX ? fmax(total, partial[own][thread]) : total + partial[own][thread];
  }
  partial[own][lane] = total;
  __syncthreads();
  total = 0;
  for (int thread = 0; thread < WARP && threadIdx.x < SCALE; ++thread) {
    const double value = partial[threadIdx.x][thread];
    total = threadIdx.x == ABSMAX ? fmax(total, value) : total + value;
  }
  return total;
}

struct Meter {
  const Request request;
  const double factor;
  Bits largest, absmax = 0;
  u32 overflows = 0, underflows = 0, infinities = 0, nans = 0, broken = 0;
  double error = 0, norm = 0;

  __device__ explicit Meter(const Request& given) : request(given), factor(1 / given.scale) {
    convert(double_bits(request.limit), largest);
  }

  // Rounds the value for place i, stores it and counts it.
  __device__ void put(Index i, Bits bits) {
    const Bits unsigned_part = ~(Bits)0 >> 1;
    const Bits infinity = unsigned_part >> Wide::MANTISSA << Wide::MANTISSA;
    const Bits size = bits & unsigned_part;
    Bits rounded = size < infinity ? round_size(size) : size;
    const bool overflow = size < infinity && rounded > largest;
    if (overflow) rounded = request.saturate ? largest : infinity;
    const Bits result = rounded | (bits ^ size);
    Target::Bits narrow;
    convert(result, narrow);
    request.target[i] = Target::pack(narrow);
    if (!request.row) return;

    const bool has_floor = request.mask_floor == request.mask_floor;
    if (!has_floor || !(from_bits(bits) <= request.mask_floor)) {
      if (size < infinity && size > absmax) absmax = size;
      overflows += overflow;
      infinities += size == infinity;
    }
    underflows += size && !rounded;
    nans += size > infinity;
    if (!request.reference || (request.keep && !request.keep[i / (Index)request.span])) return;

    const double expected = from_bits(Reference::unpack(request.reference[i]));
    if (!(fabs(expected) < from_bits(infinity)) || expected <= request.mask_floor) return;
    const double scaled = expected * factor;
    norm += scaled * scaled;
    if (rounded < infinity) {
      const double difference = from_bits(result) * factor - scaled;
      error += difference * difference;
    } else {
      ++broken;
    }
  }

  // Every thread of the grid must call it, once.
  __device__ void finish() {
    double* const row = request.row;
    if (!row) return;
    const double mine[SCALE] = {from_bits(absmax), (double)overflows, (double)underflows,
                                (double)infinities, (double)nans, (double)broken, error, norm};
    const double total = over_block(mine);
    const int field = threadIdx.x;
    const bool is_sum = field == ERROR || field == NORM;
    const bool gathers = request.reference && gridDim.x > 1;
    volatile Workspace* const workspace = request.workspace;
    if (field == ABSMAX) {
      // Doubles that are not negative are ordered as their bits are.
      atomicMax((u64*)row, double_bits(total));
      row[SCALE] = request.scale;
    } else if (is_sum && gathers) {
      workspace->sums[field - ERROR][blockIdx.x] = total;
      __threadfence();
    } else if (field < SCALE && total != 0) {
      atomicAdd(row + field, total);  // Counts are whole numbers, whose sum has no order.
    }
    if (!gathers) return;

    __shared__ bool is_last;
    __syncthreads();
    // The counter wraps to zero, ready for the next kernel.
    const u32 last = gridDim.x - 1;
    if (field == 0) is_last = atomicInc(&request.workspace->finished, last) == last;
    __syncthreads();
    if (!is_last) return;
    __threadfence();
    double sums[SCALE] = {};
    for (u32 block = threadIdx.x; block < gridDim.x; block += THREADS) {
      sums[ERROR] += workspace->sums[0][block];
      sums[NORM] += workspace->sums[1][block];
    }
    const double whole = over_block(sums);
    if (is_sum) row[field] = whole;
  }
};

#define FOR_EACH(i, count) \
  for (Index i = (Index)blockIdx.x * THREADS + threadIdx.x; i < (Index)(count); \
       i += (Index)gridDim.x * THREADS)
