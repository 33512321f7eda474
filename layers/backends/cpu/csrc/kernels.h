// Every kernel, compiled once per instruction set. The including file defines LANES and REGISTERS.

namespace {
// clang-format off
#include "simd.h"
#include "threads.h"
#include "products.h"
#include "rotary.h"
#include "norm.h"
#include "linear.h"
#include "softmax.h"
#include "attention.h"
// clang-format on
}  // namespace
