// 512-bit vectors: Skylake servers, Zen 4 and later.
#include "isa/target.h"

#ifdef __x86_64__
BEGIN_TARGET(AVX512_FEATURES)
#define LANES 16
#define REGISTERS 32
#include "bindings/registry.h"
END_TARGET

static bool is_supported() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512vl");
}

const InstructionSet avx512_set{"avx512", is_supported, std::begin(KERNELS), std::end(KERNELS)};
#endif
