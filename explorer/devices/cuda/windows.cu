// Windows that slide over contiguous (N, C, H, W) images. It follows bits.cuh, and the host defines
// Index. A thread takes one place of the output, so adjacent threads read and write side by side.

TYPES

struct Window2d {
  long long samples, channels;
  long long size[2], kernel[2], strides[2], dilations[2], before[2], output[2];

  __device__ Index places() const { return (Index)(output[0] * output[1]); }

  // Calls `see(tap, is_inside, offset in the image)` for each value of the window at `place`.
  template <class Visitor>
  __device__ void visit(Index place, Visitor see) const {
    const int top = (int)(place / (Index)output[1]) * (int)strides[0] - (int)before[0];
    const int left = (int)(place % (Index)output[1]) * (int)strides[1] - (int)before[1];
    for (int i = 0, tap = 0; i < kernel[0]; ++i) {
      const int row = top + i * (int)dilations[0];
      for (int j = 0; j < kernel[1]; ++j, ++tap) {
        const int column = left + j * (int)dilations[1];
        see(tap, row >= 0 && row < size[0] && column >= 0 && column < size[1],
            row * size[1] + column);
      }
    }
  }
};

#define FOR_EACH(i, count) \
  for (Index i = (Index)blockIdx.x * blockDim.x + threadIdx.x; i < (Index)(count); \
       i += (Index)gridDim.x * blockDim.x)

// Fills columns of shape (C * taps, N * places), in the type of `x`.
extern "C" __global__ void gather(const Window2d window, const void* x, long long kind,
                                  void* columns) {
  const Index width = (Index)window.samples * window.places();
  FOR_EACH(i, window.channels * width) {
    const Index channel = i / width, column = i % width, sample = column / window.places();
    const u64 image = (sample * window.channels + channel) * window.size[0] * window.size[1];
    const u64 first = channel * window.kernel[0] * window.kernel[1] * width + column;
    window.visit(column % window.places(), [&](int tap, bool inside, long long offset) {
      const u64 target = first + (u64)tap * width;
      if (kind == SINGLE) {
        ((u32*)columns)[target] = inside ? ((const u32*)x)[image + offset] : 0;
      } else {
        ((u16*)columns)[target] = inside ? ((const u16*)x)[image + offset] : 0;
      }
    });
  }
}

// Each channel of `x` gives `repeats` of `y`: its maxima, its sums, or its sums under `weights`.
extern "C" __global__ void slide(const Window2d window, const void* x, long long kind,
                                 const void* weights, long long weight_kind, long long repeats,
                                 long long largest, float* y) {
  const Index filters = (Index)(window.channels * repeats);
  const float neutral = largest ? __uint_as_float(0xFF800000u) : 0;
  FOR_EACH(i, window.samples * filters * window.places()) {
    const Index plane = i / window.places();
    const u64 image = plane / (Index)repeats * window.size[0] * window.size[1];
    const u64 filter = plane % filters * window.kernel[0] * window.kernel[1];
    float found = neutral;
    window.visit(i % window.places(), [&](int tap, bool inside, long long offset) {
      const float value = inside ? load(x, kind, image + offset) : neutral;
      const float weight = weights ? load(weights, weight_kind, filter + tap) : 1;
      found = largest ? at_least(found, value) : found + value * weight;
    });
    y[i] = found;
  }
}
