// 128-bit vectors with widening loads: every 64-bit Arm processor.
#include "isa/target.h"

#ifdef __aarch64__
#define LANES 4
#define REGISTERS 32
#include "bindings/registry.h"

const InstructionSet neon_set{"neon", [] { return true; }, std::begin(KERNELS), std::end(KERNELS)};
#endif
