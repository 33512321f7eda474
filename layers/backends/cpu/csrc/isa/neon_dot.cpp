// NEON with integer dot products: Kunpeng 920, Graviton 2, Apple M1 and later.
#include "isa/target.h"

#ifdef __aarch64__
#ifdef __linux__
#include <sys/auxv.h>
#endif

#ifdef __clang__
BEGIN_TARGET("dotprod")
#elif defined(__ARM_FEATURE_DOTPROD)
BEGIN_TARGET("+dotprod")  // Naming an architecture would drop the others that the flags ask for.
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
#define LANES 4
#define REGISTERS 32
#define HAS_INTEGER_DOTS
#include "bindings/registry.h"
END_TARGET

static bool is_supported() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}

constexpr auto OWN = kernels_using(Dots::integer);
const InstructionSet neon_dot_set{"neon_dot", is_supported, OWN.data(), OWN.data() + OWN.size(), &neon_set};
#endif
