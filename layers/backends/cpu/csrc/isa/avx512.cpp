#include "bindings/launch.h"

#ifdef __x86_64__
// GCC 12 warns about the vectors that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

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
