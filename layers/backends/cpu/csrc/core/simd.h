// Vectors of LANES floats: loading and storing each dtype, shuffles, and elementary functions.
// The file in isa/ that is being compiled defines LANES and REGISTERS.
#pragma once

#include "core/types.h"

namespace {

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

typedef float Vec __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));
typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// Keeps a value in a register, where the compiler would load it again for each use.
INLINE Vec in_register(Vec x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

// Mapped weights can sit at any address, so all access goes through memcpy.
template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

INLINE Bits extend(Halves halves) {
#if LANES == 16
  return (Bits)_mm512_cvtepu16_epi32((__m256i)halves);
#elif LANES == 8
  return (Bits)_mm256_cvtepu16_epi32((__m128i)halves);
#elif defined(__aarch64__)
  return (Bits)vmovl_u16((uint16x4_t)halves);  // GCC would widen lane by lane.
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

struct Float32 {
  static constexpr Index size = 4;
  static INLINE Vec load(const void* from) { return read<Vec>(from); }
  static INLINE void store(void* to, Vec x) { write(to, x); }
};

struct BFloat16 {
  static constexpr Index size = 2;
#ifdef __aarch64__
  static INLINE Vec load(const void* from) { return (Vec)vshll_n_u16(read<uint16x4_t>(from), 16); }
  static INLINE Vec half_of(uint16x8_t pair, bool upper) {
    return (Vec)(upper ? vshll_high_n_u16(pair, 16) : vshll_n_u16(vget_low_u16(pair), 16));
  }
#else
  static INLINE Vec load(const void* from) { return (Vec)(extend(read<Halves>(from)) << 16); }
#endif
  static INLINE void store(void* to, Vec x) {
    const Bits bits = (Bits)x;
    const Bits nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    write(to, __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7fc0, Halves));
  }
};

struct Float16 {
  static constexpr Index size = 2;
#if LANES == 16
  static INLINE Vec load(const void* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
  static INLINE void store(void* to, Vec x) { write(to, _mm512_cvtps_ph(x, 0)); }
#elif LANES == 8
  static INLINE Vec load(const void* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
  static INLINE void store(void* to, Vec x) { write(to, _mm256_cvtps_ph(x, 0)); }
#elif defined(__aarch64__)
  static INLINE Vec load(const void* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
  static INLINE Vec half_of(uint16x8_t pair, bool upper) {
    return upper ? vcvt_high_f32_f16((float16x8_t)pair) : vcvt_f32_f16(vget_low_f16((float16x8_t)pair));
  }
  static INLINE void store(void* to, Vec x) { write(to, vcvt_f16_f32(x)); }
#else
  // The exponent biases of the two formats differ by 112.
  static INLINE Vec load(const void* from) {
    const Bits half = extend(read<Halves>(from)), magnitude = half & 0x7fff;
    const Bits finite = (Bits)((Vec)(magnitude << 13) * 0x1p112f);
    return (Vec)((magnitude < 0x7c00 ? finite : finite | 0x7f800000) | (half & 0x8000) << 16);
  }
  static INLINE void store(void* to, Vec x) {
    const Bits magnitude = (Bits)x & 0x7fffffff;
    const Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - (Bits)splat(0.5f);
    const Bits normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    Bits half = magnitude < (113 << 23) ? subnormal : normal;
    half = magnitude < (143 << 23) ? half : Bits{} + 0x7c00;
    half = x == x ? half : Bits{} + 0x7e00;
    write(to, __builtin_convertvector(half | ((Bits)x >> 16 & 0x8000), Halves));
  }
#endif
};

// Loads vector `v` of `count` that lie side by side. NEON widens either half of a register in one
// instruction, so two neighbours share a read.
template <class T, int count>
INLINE Vec load_among(const char* from, int v) {
#ifdef __aarch64__
  if constexpr (T::size == 2 && count % 2 == 0) return T::half_of(read<uint16x8_t>(from + v / 2 * 16), v % 2);
#endif
  return T::load(from + v * LANES * T::size);
}

template <class Body>
INLINE void with_type(Dtype dtype, Body body) {
  if (dtype == Dtype::float32) return body(Float32{});
  if (dtype == Dtype::bfloat16) return body(BFloat16{});
  body(Float16{});
}

template <class Body>
INLINE void with_types(Dtype first, Dtype second, Body body) {
  with_type(first, [&](auto a) { with_type(second, [&](auto b) { body(a, b); }); });
}

// Loads elements [at, at + LANES) of an array that ends at `end`; those past the end read as zero.
template <class T>
INLINE Vec load(const void* array, Index at, Index end) {
  const char* from = static_cast<const char*>(array) + at * T::size;
  if (__builtin_expect(at + LANES <= end, 1)) return T::load(from);
  char padded[sizeof(Vec)] = {};
  if (at < end) std::memcpy(padded, from, (end - at) * T::size);
  return T::load(padded);
}

template <class T>
INLINE void store(void* array, Index at, Index end, Vec x) {
  char* to = static_cast<char*>(array) + at * T::size;
  if (__builtin_expect(at + LANES <= end, 1)) return T::store(to, x);
  char padded[sizeof(Vec)];
  T::store(padded, x);
  if (at < end) std::memcpy(to, padded, (end - at) * T::size);
}

// Returns the vector at an aligned place in scratch memory.
INLINE Vec& vec(float* at) { return *reinterpret_cast<Vec*>(at); }
INLINE Vec vec(const float* at) { return *reinterpret_cast<const Vec*>(at); }

// Converts `count` elements into scratch memory, padding with zeros to whole vectors.
template <class T>
INLINE void widen(float* to, const char* from, Index count) {
  for (Index i = 0; i < count; i += LANES) vec(to + i) = load<T>(from, i, count);
}

inline void widen(Dtype dtype, float* to, const char* from, Index count) {
  with_type(dtype, [&](auto type) { widen<decltype(type)>(to, from, count); });
}

inline void convert(Dtype from_dtype, const void* from, Dtype to_dtype, void* to, Index count) {
  if (from_dtype == to_dtype) return void(std::memmove(to, from, count * size_of(to_dtype)));
  with_types(from_dtype, to_dtype, [&](auto source, auto target) {
    for (Index i = 0; i < count; i += LANES)
      store<decltype(target)>(to, i, count, load<decltype(source)>(from, i, count));
  });
}

inline void narrow(Dtype dtype, char* to, const float* from, Index count) {
  convert(Dtype::float32, from, dtype, to, count);
}

// The `near` ones stay within groups of four lanes, which is a single cheap instruction.
enum class Pick { evens, odds, zip_low, zip_high, near_evens, near_odds };

constexpr int source_lane(Pick pick, int lane) {
  if (pick == Pick::evens || pick == Pick::odds) return 2 * lane + (pick == Pick::odds);
  if (pick == Pick::near_evens || pick == Pick::near_odds)
    return lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2 * LANES + (pick == Pick::near_odds);
  return lane / 2 + lane % 2 * LANES + (pick == Pick::zip_high ? LANES / 2 : 0);
}

template <Pick pick, int... lane>
INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, source_lane(pick, lane)...);
#else
  return __builtin_shuffle(a, b, Ints{source_lane(pick, lane)...});
#endif
}

template <Pick pick>
INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<pick>(a, b, std::make_integer_sequence<int, LANES>{});
}

INLINE void transpose(Vec (&rows)[LANES]) {
  UNROLL for (int round = 1; round < LANES; round *= 2) {
    Vec zipped[LANES];
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = shuffle<Pick::zip_low>(rows[i], rows[i + LANES / 2]);
      zipped[2 * i + 1] = shuffle<Pick::zip_high>(rows[i], rows[i + LANES / 2]);
    }
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
  }
}

typedef float Quad __attribute__((vector_size(16)));

// Sums the lanes of each vector. Folding in pairs shares the shuffles between them.
INLINE Quad sums_of(Vec a, Vec b, Vec c, Vec d) {
  // A lambda that cannot capture gets a function pointer too, which GCC builds without the vector units.
  const auto fold = [&](Vec x, Vec y) __attribute__((always_inline)) {
    return shuffle<Pick::near_evens>(x, y) + shuffle<Pick::near_odds>(x, y);
  };
  const Vec folded = fold(fold(a, b), fold(c, d));
  Quad sums{folded[0], folded[1], folded[2], folded[3]};
  UNROLL for (int i = 4; i < LANES; i += 4) sums +=
      Quad{folded[i], folded[i + 1], folded[i + 2], folded[i + 3]};
  return sums;
}

INLINE float sum_of(Vec x) { return sums_of(x, x, x, x)[0]; }

INLINE float max_of(Vec x) {
  UNROLL for (int n = 1; n < LANES; n *= 2) {
    x = larger(shuffle<Pick::evens>(x, x), shuffle<Pick::odds>(x, x));
  }
  return x[0];
}

// Computes e^x to about one ulp. It is 0 below -80, which keeps slow subnormals out of the products. NaN
// stays NaN.
INLINE Vec exp(Vec x) {
  const Vec bounded = x > 88.0f ? splat(88.0f) : x;
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  const Vec shifted = bounded * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
  const Vec rest = bounded - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2 in two parts
  Vec series = splat(1.0f / 5040);
  UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * rest + term;
  }
  return x < -80.0f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

INLINE Vec tanh(Vec x) {
  // The closed form cancels near zero, where the series is exact to rounding.
  const Vec square = x * x;
  Vec series = splat(62.0f / 2835);
  UNROLL for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = series * square + term;
  return square < 0.09f ? x * series : 1.0f - 2.0f / (exp(x + x) + 1.0f);
}

INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }
INLINE Vec silu(Vec x) { return x / (1.0f + exp(-x)); }

}  // namespace
