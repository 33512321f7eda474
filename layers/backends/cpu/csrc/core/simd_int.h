// The integer operations and shuffles that quantized weights and integer products need.
//
// Each kind of processor has a header with these:
//   signed_bytes(from)     widens LANES bytes
//   permute(x, lanes)      gives x[lanes[i]] in lane i
// If it defines HAS_PAIR_PRODUCTS:
//   signed_pairs(from)                       widens 2 * LANES bytes to int16
//   pair_products(a, b)                      gives each lane the sum of the two products of its int16
//   add_pair_products(sums, a, b)            adds those to the sums
// If it defines HAS_QUAD_PRODUCTS:
//   add_quad_products(sums, codes, inputs)   adds the four products of its bytes: 0 to 32, by signed ones
//   total_of_quads(sums)                     makes int32 of such sums, if each is below 2^15 for its first
//                                            two bytes and for its last two
//   look_up(table, bytes)                    gives table[bytes[i]] in byte i
// If it defines HAS_SPLIT_PRODUCTS, the codes of `add_quad_products` may be any signed bytes:
//   split_pairs(pairs)     makes of each four int16 a word of high bytes and one of low bytes, all signed
#pragma once

#include "core/simd.h"

namespace {

typedef uint8_t Table __attribute__((vector_size(16)));
typedef uint16_t Pairs __attribute__((vector_size(LANES * 4)));
typedef uint8_t Quads __attribute__((vector_size(LANES * 4)));

}  // namespace

#if LANES > 4
#include "core/simd_int_x86.h"
#elif defined(__aarch64__)
#include "core/simd_int_neon.h"
#else
namespace {

typedef int8_t Bytes __attribute__((vector_size(LANES)));

INLINE Ints signed_bytes(const char* from) { return __builtin_convertvector(read<Bytes>(from), Ints); }

}  // namespace
#endif

namespace {

// Holds a word of inputs that every lane multiplies by. `sdot` needs no copy of it in each lane.
#ifdef HAS_SPLIT_PRODUCTS
using SharedWord = uint32_t;
#else
using SharedWord = Bits;
#endif

template <int... lane>
INLINE Bits lane_numbers(std::integer_sequence<int, lane...>) {
  return Bits{lane...};
}

INLINE Bits lane_numbers() { return lane_numbers(std::make_integer_sequence<int, LANES>{}); }
INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

// Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
INLINE Bits rounded_in_low_bits(Vec x) { return (Bits)(x + 0x1.8p23f); }

// Joins the low 16 bits of two lanes.
INLINE Bits pair_of(Bits first, Bits second) { return (first & 0xffff) | second << 16; }

// Keeps the larger magnitude. Compared as integers, NaN is the largest.
INLINE Vec peak_of(Vec peak, Vec x) {
  const Ints magnitude = (Ints)x & 0x7fffffff;
  return (Vec)(magnitude > (Ints)peak ? magnitude : (Ints)peak);
}

// Loads the last vector of an array. It is quicker if there are elements `before` the array to read.
template <class T>
INLINE Vec load_last(const char* array, Index at, Index end, Index before) {
#if LANES > 4 || defined(__aarch64__)
  if (before + end >= LANES) {
    const Bits lanes = lane_numbers() + static_cast<uint32_t>(at + LANES - end);
    return (Ints)lanes < LANES ? permute(T::load(array + (end - LANES) * T::size), lanes) : Vec{};
  }
#endif
  return load<T>(array, at, end);
}

}  // namespace
