// The codes of quantized weights, a run at a time. `codes.py` defines them.

constexpr Index RUN = 32;
constexpr int RUN_VECTORS = RUN / LANES;
typedef Vec Run[RUN_VECTORS];

template <class Element, int... lane>
INLINE Bits bits_by_lane(Element element, std::integer_sequence<int, lane...>) {
  return Bits{static_cast<uint32_t>(element(lane))...};
}

template <class Element>
INLINE Bits bits_by_lane(Element element) {
  return bits_by_lane(element, std::make_integer_sequence<int, LANES>{});
}

INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

INLINE Ints signed_bytes(const char* from) {
#if LANES == 16
  return (Ints)_mm512_cvtepi8_epi32(read<__m128i>(from));
#elif LANES == 8
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
#else
  typedef int8_t Bytes __attribute__((vector_size(LANES)));
  return __builtin_convertvector(read<Bytes>(from), Ints);
#endif
}

// Vector `v` of a run of 4-bit codes. The higher bits of each lane are those of its neighbours.
INLINE Bits nibbles(const char* run, int v) {
  const auto word = [&](int i) { return Bits{} + read<uint32_t>(run + (v * LANES / 8 + i) * 4); };
  const Bits place = bits_by_lane([](int lane) { return lane; }) + v * LANES % 8;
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

// `decode` gives a run's values in order, divided by UNIT. `scatter` gives them in whichever order and
// scale is cheapest, and `arrange` makes a run of inputs match that.
template <class Codes>
struct InOrder {
  static constexpr float UNIT = 1;
  static INLINE void scatter(const char* from, Run& to) { Codes::decode(from, to); }
  static INLINE void arrange(const float* from, float* to) { std::copy_n(from, RUN, to); }
};

struct Int8 : InOrder<Int8> {
  static constexpr Index BYTES = RUN;
  static INLINE void decode(const char* from, Run& to) {
    UNROLL for (int v = 0; v < RUN_VECTORS; v++) to[v] = Signed8::load(from + v * LANES);
  }
};

struct Int4 {
  static constexpr Index BYTES = RUN / 2;
  static constexpr float UNIT = 1;
  static INLINE void decode(const char* from, Run& to) {
    UNROLL for (int v = 0; v < RUN_VECTORS; v++) to[v] = to_floats((Ints)nibbles(from, v) & 15);
  }

  // Every four lanes hold the run's four words. A code is masked where it lies, which saves a shift.
  static INLINE void scatter(const char* from, Run& to) {
#if LANES == 16
    const Bits words = (Bits)_mm512_broadcast_i32x4(read<__m128i>(from));
#elif LANES == 8
    const Bits words = (Bits)_mm256_broadcastsi128_si256(read<__m128i>(from));
#else
    const Bits words = read<Bits>(from);
#endif
    const Bits own = words >> bits_by_lane([](int lane) { return lane / 4 * RUN_VECTORS * 4; });
    UNROLL for (int v = 0; v < RUN_VECTORS; v++) to[v] = to_floats((Ints)(own >> (v / 4 * 16)) & 15 << v % 4 * 4);
  }
  static INLINE void arrange(const float* from, float* to) {
    UNROLL for (int i = 0; i < RUN; i++) {
      const int v = i / LANES, lane = i % LANES;
      to[i] = from[lane % 4 * 8 + lane / 4 * RUN_VECTORS + v] / (1 << v % 4 * 4);
    }
  }
};

struct Fp4 : InOrder<Fp4> {
  static constexpr Index BYTES = RUN / 2;
  static INLINE void decode(const char* from, Run& to) {
    UNROLL for (int v = 0; v < RUN_VECTORS; v++) {
      const Bits codes = nibbles(from, v);
#if LANES == 16
      const Vec values{0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6};
      to[v] = _mm512_permutexvar_ps((__m512i)codes, values);
#elif LANES == 8
      const Vec magnitude = _mm256_permutevar8x32_ps(Vec{0, .5, 1, 1.5, 2, 3, 4, 6}, (__m256i)codes);
      to[v] = (Vec)((Bits)magnitude | (codes & 8) << 28);
#else
      const Vec normal = (Vec)(((codes & 7) + 252) << 22);
      to[v] = (Vec)((Bits)(normal < 1.0f ? 2 * normal - 1 : normal) | (codes & 8) << 28);
#endif
    }
  }
};

// With one more bit of exponent, E4M3 is a float16 that is 256 times too small.
struct Fp8 : InOrder<Fp8> {
  static constexpr Index BYTES = RUN;
  static constexpr float UNIT = 256;
  static INLINE void decode(const char* from, Run& to) {
    typedef uint16_t Pairs __attribute__((vector_size(LANES * 4)));
    UNROLL for (int v = 0; v < RUN_VECTORS; v += 2) {
#if LANES == 16
      const Pairs extended = (Pairs)_mm512_cvtepi8_epi16(read<__m256i>(from + v * LANES));
#elif LANES == 8
      const Pairs extended = (Pairs)_mm256_cvtepi8_epi16(read<__m128i>(from + v * LANES));
#else
      typedef int8_t Bytes __attribute__((vector_size(LANES * 2)));
      const Pairs extended = __builtin_convertvector(read<Bytes>(from + v * LANES), Pairs);
#endif
      // The new bit is a copy of the sign. This clears it, unless the NaN's carry sets it.
      const Pairs shifted = extended << 7, halves = shifted ^ ((shifted + 0x80) & 0x4000);
      to[v] = Float16::load(&halves);
      to[v + 1] = Float16::load(reinterpret_cast<const char*>(&halves) + 2 * LANES);
    }
  }
};

template <class Body>
INLINE void with_code(Code code, Body body) {
  if (code == Code::int4) return body(Int4{});
  if (code == Code::int8) return body(Int8{});
  if (code == Code::fp4) return body(Fp4{});
  body(Fp8{});
}
