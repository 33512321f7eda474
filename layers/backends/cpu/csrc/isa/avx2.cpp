#include "bindings/launch.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define LANES 8
#define REGISTERS 16
#include "bindings/registry.h"

#ifdef __clang__
#pragma clang attribute pop
#endif

const InstructionSet avx2_set{"avx2", std::begin(KERNELS), std::end(KERNELS)};
#endif
