#pragma once

// Marks maths shared by the CPU and CUDA. It is always inlined, so the linker never gets to choose between
// copies that were compiled for different instruction sets.
#ifdef __CUDACC__
#define FUSED_INLINE __host__ __device__ __forceinline__
#else
#define FUSED_INLINE inline __attribute__((always_inline))
#endif
