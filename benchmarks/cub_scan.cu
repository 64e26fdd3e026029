// CUB's inclusive sum, for ctypes. With no scratch memory it only says how much it needs.
#include <cub/device/device_scan.cuh>

extern "C" int cub_scan(void* scratch, size_t* bytes, const float* in, float* out, int count,
                        cudaStream_t stream) {
    return cub::DeviceScan::InclusiveSum(scratch, *bytes, in, out, count, stream);
}
