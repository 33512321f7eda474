// The codes of quantized weights, a run at a time. `layers/quantization/formats.py` defines them.
#pragma once

#include "core/simd_int.h"

namespace {

constexpr int RUN_VECTORS = RUN / LANES;

// Returns vector `v` of a run of 4-bit codes. The higher bits of each lane are those of its neighbours.
INLINE Bits nibbles(const char* run, int v) {
  const auto word = [&](int i) { return Bits{} + read<uint32_t>(run + (v * LANES / 8 + i) * 4); };
  const Bits place = lane_numbers() + v * LANES % 8;
  return (LANES <= 8 ? word(0) : place < 8 ? word(0) : word(1)) >> (place % 8 * 4);
}

struct E8M0 {
  static constexpr Index size = 1;
  static INLINE Vec load(const char* from) {
    return larger((Vec)(((Bits)signed_bytes(from) & 255) << 23), splat(0x1p-127f));
  }
};

struct Signed8 {
  static constexpr Index size = 1;
  static INLINE Vec load(const char* from) { return to_floats(signed_bytes(from)); }
};

// `decode` gives vector `v` of a run's values, divided by UNIT. For 4 bits, `to_bytes` makes of codes that
// have a byte each their values, divided by UNIT and plus BIAS, which is 0 or that of `Int8Record`.
struct AnyCode {
  static constexpr float UNIT = 1, BIAS = 0;
  static INLINE Bits to_bytes(Bits codes) { return codes; }
};

struct Int8 : AnyCode {
  static constexpr Index BYTES = RUN;
  static INLINE Vec decode(const char* run, int v) {
#ifdef __aarch64__
    return bytes_as_floats(read<Bits>(run + v / 4 * 16), v % 4);
#else
    return Signed8::load(run + v * LANES);
#endif
  }
};

struct Int4 : AnyCode {
  static constexpr Index BYTES = RUN / 2;
  static INLINE Vec decode(const char* run, int v) {
#ifdef __aarch64__
    return bytes_as_floats(nibbles_as_bytes(read<Bits>(run), v / 4), v % 4);
#else
    return to_floats((Ints)nibbles(run, v) & 15);
#endif
  }
};

struct Fp4 : AnyCode {
  static constexpr Index BYTES = RUN / 2;
  static constexpr float UNIT = 0.5, BIAS = 16;
  static INLINE Vec decode(const char* run, int v) {
#ifdef __aarch64__
    const Quads biased = (Quads)to_bytes(nibbles_as_bytes(read<Bits>(run), v / 4));
    return bytes_as_floats((Bits)(biased - static_cast<uint8_t>(BIAS)), v % 4);
#else
    const Bits codes = nibbles(run, v);
#if LANES > 4
    const Vec magnitude = permute(Vec{0, 1, 2, 3, 4, 6, 8, 12}, LANES == 8 ? codes : codes & 7);
#else
    const Vec normal = (Vec)(((codes & 7) + 254) << 22), magnitude = normal < 2.0f ? 2 * normal - 2 : normal;
#endif
    return (Vec)((Bits)magnitude | (codes & 8) << 28);
#endif
  }
#ifdef HAS_QUAD_PRODUCTS
  static INLINE Bits to_bytes(Bits codes) {
    return look_up(Table{16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4}, codes);
  }
#endif
};

// With one more bit of exponent, E4M3 is a float16 that is 256 times too small.
struct Fp8 : AnyCode {
  static constexpr Index BYTES = RUN;
  static constexpr float UNIT = 256;
  // It works on two vectors at once, and the compiler shares that between their calls.
  static INLINE Vec decode(const char* run, int v) {
#if LANES == 16
    const Pairs extended = (Pairs)_mm512_cvtepi8_epi16(read<__m256i>(run));
#elif LANES == 8
    const Pairs extended = (Pairs)_mm256_cvtepi8_epi16(read<__m128i>(run + v / 2 * 16));
#elif defined(__aarch64__)
    const Pairs extended = bytes_as_pairs(read<Bits>(run + v / 4 * 16), v / 2 % 2);
#else
    typedef int8_t Twice __attribute__((vector_size(LANES * 2)));
    const Pairs extended = __builtin_convertvector(read<Twice>(run + v / 2 * sizeof(Twice)), Pairs);
#endif
    // The new bit is a copy of the sign. This clears it, unless the NaN's carry sets it.
    const Pairs shifted = extended << 7, halves = shifted ^ ((shifted + 0x80) & 0x4000);
    return load_among<Float16, 2>(reinterpret_cast<const char*>(&halves), v % 2);
  }
};

template <class Body>
INLINE void with_code(Code code, Body body) {
  switch (code) {
    case Code::int4:
      return body(Int4{});
    case Code::int8:
      return body(Int8{});
    case Code::fp4:
      return body(Fp4{});
    case Code::fp8:
      return body(Fp8{});
    case Code::none:
      return;
  }
}

}  // namespace
