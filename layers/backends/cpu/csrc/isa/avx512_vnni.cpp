// AVX-512 with integer dot products: Cascade Lake, Zen 4 and later.
#include "isa/target.h"

#ifdef __x86_64__
BEGIN_TARGET(AVX512_FEATURES ",avx512vnni")
#define LANES 16
#define REGISTERS 32
#define HAS_INTEGER_DOTS
#include "bindings/registry.h"
END_TARGET

static bool is_supported() { return avx512_set.is_supported() && __builtin_cpu_supports("avx512vnni"); }

constexpr auto OWN = kernels_using(Dots::integer);
const InstructionSet avx512_vnni_set{"avx512_vnni", is_supported, OWN.data(), OWN.data() + OWN.size(),
                                     &avx512_set};
#endif
