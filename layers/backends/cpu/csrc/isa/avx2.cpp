// 256-bit vectors: Haswell, Zen and later.
#include "isa/target.h"

#ifdef __x86_64__
BEGIN_TARGET(AVX2_FEATURES)
#define LANES 8
#define REGISTERS 16
#include "bindings/registry.h"
END_TARGET

static bool is_supported() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

const InstructionSet avx2_set{"avx2", is_supported, std::begin(KERNELS), std::end(KERNELS)};
#endif
