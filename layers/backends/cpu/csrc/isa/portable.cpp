// 128-bit vectors with no intrinsics: NEON on Arm, SSE2 on x86.
#include "bindings/launch.h"

#define LANES 4
#ifdef __aarch64__
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#include "bindings/registry.h"

const InstructionSet portable_set{"portable", std::begin(KERNELS), std::end(KERNELS)};
