// Runs the CUDA kernels on the host, one thread after another. They share no memory between
// threads and have no barrier, so the result is the same.

#define __global__
#define __device__

static struct { unsigned x, y; } blockIdx, threadIdx, blockDim, gridDim;

static void atomicAdd(unsigned long long* sum, unsigned long long term) { *sum += term; }

#include "kernels.cu"

extern "C" void launch(void (*kernel)(void*, void*, void*, int), unsigned grid_x, unsigned grid_y,
                       unsigned threads, void* first, void* second, void* third, int fourth) {
  gridDim = {grid_x, grid_y};
  blockDim = {threads, 1};
  for (blockIdx.x = 0; blockIdx.x < grid_x; ++blockIdx.x)
    for (blockIdx.y = 0; blockIdx.y < grid_y; ++blockIdx.y)
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
        kernel(first, second, third, fourth);
}
