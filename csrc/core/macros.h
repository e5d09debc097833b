#pragma once

// Always inlined, so the linker never gets to choose between copies that were compiled for different
// instruction sets.
#define FUSED_HOST_INLINE inline __attribute__((always_inline))

// The same, for maths shared by the CPU and CUDA.
#ifdef __CUDACC__
#define FUSED_INLINE __host__ __device__ __forceinline__
#else
#define FUSED_INLINE FUSED_HOST_INLINE
#endif
