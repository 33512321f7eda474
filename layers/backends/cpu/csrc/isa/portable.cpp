// 128-bit vectors with no intrinsics, for any processor that has no set of its own.
#include "isa/target.h"

#ifndef __aarch64__
#define LANES 4
#define REGISTERS 16
#include "bindings/registry.h"

const InstructionSet portable_set{"portable", [] { return true; }, std::begin(KERNELS), std::end(KERNELS)};
#endif
