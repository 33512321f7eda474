// Lets a file compile its kernels for instructions that the rest of the extension must not assume.
//
// Such a file describes its set with these macros, before it includes the registry:
//   LANES, REGISTERS     the floats in a vector, and the vector registers
//   HAS_INTEGER_DOTS     one instruction adds four products of bytes to each lane (VNNI, `sdot`)
//   HAS_BFLOAT16_DOTS    one instruction adds two products of bfloat16 to each lane (`vdpbf16ps`)
#pragma once

#include "bindings/launch.h"

#ifdef __x86_64__
// GCC 12 warns about the vectors that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <cpuid.h>
#include <immintrin.h>
#pragma GCC diagnostic pop

#define AVX2_FEATURES "avx2,fma,f16c"
#define AVX512_FEATURES AVX2_FEATURES ",avx512f,avx512bw,avx512dq,avx512vl"
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif
