// 128-bit vectors with no intrinsics: NEON on Arm, SSE2 on x86.
#include "bindings/launch.h"

#include "bindings/registry.h"

const InstructionSet portable_set{"portable", [] { return true; }, std::begin(KERNELS), std::end(KERNELS)};
