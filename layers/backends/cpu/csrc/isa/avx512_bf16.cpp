// AVX-512 with integer and bfloat16 dot products: Cooper Lake, Sapphire Rapids, Zen 4 and later.
#include "isa/target.h"

#ifdef __x86_64__
BEGIN_TARGET(AVX512_FEATURES ",avx512vnni,avx512bf16")
#define LANES 16
#define REGISTERS 32
#define HAS_INTEGER_DOTS
#define HAS_BFLOAT16_DOTS
#include "bindings/registry.h"
END_TARGET

static bool is_supported() { return avx512_vnni_set.is_supported() && __builtin_cpu_supports("avx512bf16"); }

constexpr auto OWN = kernels_using(Dots::bfloat16);
const InstructionSet avx512_bf16_set{"avx512_bf16", is_supported, OWN.data(), OWN.data() + OWN.size(),
                                     &avx512_vnni_set};
#endif
