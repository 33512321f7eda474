#include "bindings/launch.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
#endif

#define LANES 16
#define REGISTERS 32
#include "bindings/registry.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const InstructionSet avx512_set{"avx512", std::begin(KERNELS), std::end(KERNELS)};
#endif
