#include "calls.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define REGISTERS 16
#include "kernels.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const Kernels avx2_kernels{"avx2", rotate, attend, project, normalize};
#endif
