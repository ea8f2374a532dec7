// All that differs between CUDA C and a CPU's C. The generated kernel follows it.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

#ifdef __CUDACC__

#define ON_GPU true
#define KERNEL extern "C" __global__
#define HELPER static __device__ __forceinline__
#define NOT_INLINED static __device__ __noinline__
#define FOR_EACH_THREAD(count) \
  const i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x; \
  if (thread < count)
// XLA aligns its buffers on a GPU, and knowing so lets neighbours move in one instruction.
#define ALIGNED(pointer) __builtin_assume_aligned(pointer, 16)
#define GPU_PRAGMA(text) _Pragma(#text)
#define count_ones __popcll
#define count_leading_zeros __clzll

#else

#include <math.h>
#include <stdbool.h>
#define ON_GPU false
#define KERNEL
#define HELPER static inline
#define NOT_INLINED static
#define FOR_EACH_THREAD(count) for (i64 thread = 0; thread < count; thread++)
#define ALIGNED(pointer) (pointer)
#define GPU_PRAGMA(text)
#define count_ones __builtin_popcountll
#define count_leading_zeros __builtin_clzll

#endif

#define BITCAST(name, From, To) \
  HELPER To name(From x) { union { From from; To to; } both; both.from = x; return both.to; }
BITCAST(as_f32, u32, f32)
BITCAST(as_f64, u64, f64)
BITCAST(bits_of_f32, f32, u32)
BITCAST(bits_of_f64, f64, u64)

// Threefry-2x32 with 20 rounds (Salmon et al. 2011). The first word of the result is the low one.
#define MIX(distance) left += right; right = (right << distance | right >> (32 - distance)) ^ left;
#define ODD_ROUNDS MIX(13) MIX(15) MIX(26) MIX(6)
#define EVEN_ROUNDS MIX(17) MIX(29) MIX(16) MIX(24)
#define ADD_KEY(first, second, count) left += first; right += second + count;
HELPER u64 threefry(u32 key0, u32 key1, u32 left, u32 right) {
  const u32 key2 = key0 ^ key1 ^ 0x1BD11BDAu;
  ADD_KEY(key0, key1, 0) ODD_ROUNDS
  ADD_KEY(key1, key2, 1) EVEN_ROUNDS
  ADD_KEY(key2, key0, 2) ODD_ROUNDS
  ADD_KEY(key0, key1, 3) EVEN_ROUNDS
  ADD_KEY(key1, key2, 4) ODD_ROUNDS
  ADD_KEY(key2, key0, 5)
  return (u64)right << 32 | left;
}
// For a kernel with so many draws that a copy for each would be slow to compile.
NOT_INLINED u64 call_threefry(u32 key0, u32 key1, u32 left, u32 right) {
  return threefry(key0, key1, left, right);
}

