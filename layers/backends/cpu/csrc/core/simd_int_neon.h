// The integer operations of NEON. `simd_int.h` says what each does.
//
// There are no pair products, since NEON multiplies int16 no faster than float32. Two `sdot`, one for each
// byte of the int16, do the work of four such products.
#pragma once

#include "core/simd.h"

#define HAS_QUAD_PRODUCTS

namespace {

INLINE Ints signed_bytes(const char* from) {
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from)))));
}

INLINE Bits look_up(Table table, Bits bytes) {
  return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)bytes);
}
INLINE Vec permute(Vec x, Bits lanes) { return (Vec)look_up((Table)x, lanes * 0x04040404 + 0x03020100); }

// Gives a quarter of 16 signed bytes as floats. Each goes to the top of its lane, and is read as fixed point.
INLINE Vec bytes_as_floats(Bits bytes, int quarter) {
  const Bits places = (Bits{0, 1, 2, 3} + quarter * 4) << 24 | 0xffffff;  // 255 looks up a zero
  return vcvtq_n_f32_s32((int32x4_t)look_up((Table)bytes, places), 24);
}

INLINE Pairs bytes_as_pairs(Bits bytes, bool upper) {
  return (Pairs)(upper ? vmovl_high_s8((int8x16_t)bytes) : vmovl_s8(vget_low_s8((int8x16_t)bytes)));
}

// Gives a byte to each of the first or the last 16 of 32 nibbles.
INLINE Bits nibbles_as_bytes(Bits nibbles, bool upper) {
  const uint8x16_t evens = (uint8x16_t)nibbles & 15, odds = (uint8x16_t)nibbles >> 4;
  return (Bits)(upper ? vzip2q_u8(evens, odds) : vzip1q_u8(evens, odds));
}

#ifdef HAS_INTEGER_DOTS
#define HAS_SPLIT_PRODUCTS

// A low byte of 128 or more reads as 256 less, and its high byte makes up for that.
INLINE Bits split_pairs(Bits pairs) {
  const Quads places{1, 3, 5, 7, 0, 2, 4, 6, 9, 11, 13, 15, 8, 10, 12, 14};
  return look_up((Table)(((Pairs)pairs + 128) ^ 128), (Bits)places);
}

// Before Clang 16, the intrinsic is there only if the whole file is compiled for it.
INLINE Ints add_quad_products(Ints sums, Bits codes, Bits inputs) {
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(inputs));
  return sums;
}
INLINE Ints add_quad_products(Ints sums, Bits codes, uint32_t inputs) {
  asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(codes), "w"(inputs));
  return sums;
}
#else
INLINE Ints add_quad_products(Ints sums, Bits codes, Bits inputs) {
  const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)inputs;
  const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
  return (Ints)vpadalq_s16((int32x4_t)sums, pairs);
}
#endif
INLINE Ints total_of_quads(Ints sums) { return sums; }

}  // namespace
