// The integer operations of NEON. `simd_int.h` says what each does.
//
// There are no pair products, since NEON multiplies int16 no faster than float32.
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

// Gives the signed top byte of each lane as a float. The other bytes are zero.
INLINE Vec top_bytes(Bits x) { return vcvtq_n_f32_s32((int32x4_t)x, 24); }

// These two give vector `v` of signed bytes, as floats or as int16. Neighbouring vectors share a read.
INLINE Vec bytes_as_floats(const char* from, int v) {
  const Bits places = (Bits{0, 1, 2, 3} + v % 4 * 4) << 24 | 0xffffff;  // 255 looks up a zero
  return top_bytes(look_up(read<Table>(from + v / 4 * 16), places));
}

INLINE Pairs bytes_as_pairs(const char* from, int v) {
  const int8x16_t bytes = read<int8x16_t>(from + v / 2 * 16);
  return (Pairs)(v % 2 ? vmovl_high_s8(bytes) : vmovl_s8(vget_low_s8(bytes)));
}

#ifdef HAS_INTEGER_DOTS
// Before Clang 16, the intrinsic is there only if the whole file is compiled for it.
INLINE Ints add_quad_products(Ints sums, Bits codes, Bits inputs) {
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(inputs));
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
