// The integer operations of AVX2 and AVX-512. `simd_int.h` says what each does.
#pragma once

#include "core/simd.h"

#define HAS_PAIR_PRODUCTS
#define HAS_QUAD_PRODUCTS

namespace {

#if LANES == 16
INLINE Ints signed_bytes(const char* from) { return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from)); }
INLINE Bits signed_pairs(const char* from) { return (Bits)_mm512_cvtepi8_epi16(read<__m256i>(from)); }
INLINE Vec permute(Vec x, Bits lanes) { return _mm512_permutexvar_ps((__m512i)lanes, x); }
INLINE Bits look_up(Table table, Bits bytes) {
  return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)bytes);
}
INLINE Ints pair_products(Bits a, Bits b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#define VNNI(name) name " %2, %1, %0"
#else
INLINE Ints signed_bytes(const char* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
}
INLINE Bits signed_pairs(const char* from) { return (Bits)_mm256_cvtepi8_epi16(read<__m128i>(from)); }
INLINE Vec permute(Vec x, Bits lanes) { return _mm256_permutevar8x32_ps(x, (__m256i)lanes); }
INLINE Bits look_up(Table table, Bits bytes) {
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)bytes);
}
INLINE Ints pair_products(Bits a, Bits b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#define VNNI(name) "%{vex%} " name " %2, %1, %0"
#endif

#ifdef HAS_INTEGER_DOTS
// With the intrinsics, GCC copies every sum to another register and back.
INLINE Ints add_pair_products(Ints sums, Bits a, Bits b) {
  asm(VNNI("vpdpwssd") : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
INLINE Ints add_quad_products(Ints sums, Bits codes, Bits inputs) {
  asm(VNNI("vpdpbusd") : "+v"(sums) : "v"(codes), "v"(inputs));
  return sums;
}
INLINE Ints total_of_quads(Ints sums) { return sums; }
#else
// Given two statements, GCC forms all of a tile's products first, and spills the sums.
INLINE Ints add_pair_products(Ints sums, Bits a, Bits b) {
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  return sums;
}
// A lane holds two 16-bit sums, which may wrap on the way.
INLINE Ints add_quad_products(Ints sums, Bits codes, Bits inputs) {
  Ints products;
  asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(codes), "v"(inputs));
  return sums;
}
INLINE Ints total_of_quads(Ints sums) { return pair_products((Bits)sums, Bits{} + 0x00010001); }
#endif

}  // namespace
