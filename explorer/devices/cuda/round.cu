// Rounding and statistics of a contiguous tensor. It follows meter.cuh.

extern "C" __global__ void __launch_bounds__(THREADS)
    round_and_measure(const Request request, const Source::Stored* source) {
  Meter meter(request);
  FOR_EACH(i, request.count) {
    Bits bits;
    convert(Source::unpack(source[i]), bits);
    meter.put(i, bits);
  }
  meter.finish();
}
