// The integer operations and shuffles that quantized weights need.
#pragma once

#include "core/simd.h"

namespace {

template <int... lane>
INLINE Bits lane_numbers(std::integer_sequence<int, lane...>) {
  return Bits{lane...};
}

INLINE Bits lane_numbers() { return lane_numbers(std::make_integer_sequence<int, LANES>{}); }
INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

typedef int8_t Bytes __attribute__((vector_size(LANES)));

INLINE Bytes low_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }

#if LANES == 16
INLINE Ints signed_bytes(const char* from) { return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from)); }
INLINE Vec permute(Vec x, Bits lanes) { return _mm512_permutexvar_ps((__m512i)lanes, x); }
INLINE Bits first_words(const char* from, int count) {
  return (Bits)_mm512_maskz_loadu_epi32((1 << count) - 1, from);
}
INLINE Bits look_up(__m128i table, Bits bytes) {
  return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)bytes);
}

// Gives in each lane `factor` times the sum of eight products, of unsigned bytes `a` and signed bytes `b`.
INLINE Ints byte_products(const Bits (&a)[2], const Bits* b, int16_t factor) {
  const auto pairs = [&](int i) { return _mm512_maddubs_epi16((__m512i)a[i], (__m512i)b[i]); };
  return (Ints)_mm512_madd_epi16(_mm512_add_epi16(pairs(0), pairs(1)), _mm512_set1_epi16(factor));
}

// Adds such sums by VNNI. The intrinsic would make the whole set need it, and some processors lack it.
INLINE Ints add_byte_products(Ints sums, const Bits (&a)[2], const Bits* b) {
  UNROLL for (int i = 0; i < 2; i++) asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a[i]), "v"(b[i]));
  return sums;
}
#elif LANES == 8
INLINE Ints signed_bytes(const char* from) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
}
INLINE Vec permute(Vec x, Bits lanes) { return _mm256_permutevar8x32_ps(x, (__m256i)lanes); }
INLINE Bits first_words(const char* from, int count) {
  return (Bits)_mm256_maskload_epi32(reinterpret_cast<const int*>(from),
                                     (__m256i)((Ints)lane_numbers() < count));
}
INLINE Bits look_up(__m128i table, Bits bytes) {
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)bytes);
}

INLINE Ints byte_products(const Bits (&a)[2], const Bits* b, int16_t factor) {
  const auto pairs = [&](int i) { return _mm256_maddubs_epi16((__m256i)a[i], (__m256i)b[i]); };
  return (Ints)_mm256_madd_epi16(_mm256_add_epi16(pairs(0), pairs(1)), _mm256_set1_epi16(factor));
}
#else
INLINE Ints signed_bytes(const char* from) { return __builtin_convertvector(read<Bytes>(from), Ints); }
#endif

// Loads the last vector of an array. It is quicker if there are elements `before` the array to read.
template <class T>
INLINE Vec load_last(const char* array, Index at, Index end, Index before) {
#if LANES > 4
  if (before + end >= LANES) {
    const Bits lanes = lane_numbers() + static_cast<uint32_t>(at + LANES - end);
    return (Ints)lanes < LANES ? permute(T::load(array + (end - LANES) * T::size), lanes) : Vec{};
  }
#endif
  return load<T>(array, at, end);
}

}  // namespace
