// AVX2 with integer dot products: Alder Lake and later.
#include "isa/target.h"

#ifdef __x86_64__
BEGIN_TARGET(AVX2_FEATURES)
#define LANES 8
#define REGISTERS 16
#define HAS_INTEGER_DOTS
#include "bindings/registry.h"
END_TARGET

static bool is_supported() {
  unsigned eax, ebx, ecx, edx;  // Few compilers know AVX-VNNI by name.
  return avx2_set.is_supported() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
}

constexpr auto OWN = kernels_using(Dots::integer);
const InstructionSet avx2_vnni_set{"avx2_vnni", is_supported, OWN.data(), OWN.data() + OWN.size(), &avx2_set};
#endif
