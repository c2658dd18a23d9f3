// All that differs between instruction sets. The folder is compiled once for each.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstdint>
#include <cstring>

namespace magus::cpu {

#ifdef __AVX512BW__
#define MAGUS_SIMD(name) _mm512_##name
using Bytes = __m512i;
constexpr int kRegisters = 32;
#else
#define MAGUS_SIMD(name) _mm256_##name
using Bytes = __m256i;
constexpr int kRegisters = 16;
#endif

#define MAGUS_UNROLL _Pragma("GCC unroll 24")  // which keeps an array of vectors in registers

using Floats = float __attribute__((vector_size(sizeof(Bytes))));
using Ints = std::int32_t __attribute__((vector_size(sizeof(Bytes))));
constexpr int kLanes = sizeof(Floats) / sizeof(float);
constexpr int kLineBytes = 64;

template <class T>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

inline Floats splat(float x) { return MAGUS_SIMD(set1_ps)(x); }
inline Bytes splat_word(const void* from) { return MAGUS_SIMD(set1_epi32)(load<int>(from)); }

// Each lane gains the dot product of its 4 unsigned and 4 signed bytes. Without VNNI it holds that
// as two sums of 16 bits until they are widened, which saves every other multiplication.
#ifdef __AVX512VNNI__
constexpr bool kHasWideSums = true;
inline Ints add_dot4(Ints sums, Bytes weights, Bytes inputs) {
  return Ints(_mm512_dpbusd_epi32(Bytes(sums), weights, inputs));
}
inline Ints widen(Ints sums) { return sums; }
#else
constexpr bool kHasWideSums = false;
inline Ints add_dot4(Ints sums, Bytes weights, Bytes inputs) {
  // From the intrinsic, GCC makes a copy of each sum, and reorders them until they spill.
  asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(MAGUS_SIMD(maddubs_epi16)(weights, inputs)));
  return sums;
}
inline Ints widen(Ints sums) {
  return Ints(MAGUS_SIMD(madd_epi16)(Bytes(sums), MAGUS_SIMD(set1_epi16)(1)));
}
#endif

// The same over a word of 4 bytes, or without VNNI of two 16-bit numbers. It never saturates.
inline Ints add_exact_dot(Ints sums, Bytes unsigned_codes, Bytes signed_codes) {
#ifdef __AVX512VNNI__
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_codes), "v"(signed_codes));
#else
  asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(MAGUS_SIMD(madd_epi16)(unsigned_codes, signed_codes)));
#endif
  return sums;
}

inline Ints lane_numbers() {
#ifdef __AVX512BW__
  return Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#else
  return Ints{0, 1, 2, 3, 4, 5, 6, 7};
#endif
}

// Lane i gets lane i ^ distance, which is a power of two.
[[gnu::always_inline]] inline Floats swap_lanes(Floats x, int distance) {
  if (distance == 1) return MAGUS_SIMD(permute_ps)(x, 0xB1);
  if (distance == 2) return MAGUS_SIMD(permute_ps)(x, 0x4E);
#ifdef __AVX512BW__
  return distance == 4 ? _mm512_shuffle_f32x4(x, x, 0xB1) : _mm512_shuffle_f32x4(x, x, 0x4E);
#else
  return _mm256_permute2f128_ps(x, x, 1);
#endif
}

// Of lanes that each fit a signed byte.
inline void store_bytes(std::int8_t* to, Ints x) {
#ifdef __AVX512BW__
  store(to, _mm512_cvtepi32_epi8(Bytes(x)));
#else
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(Bytes(x)), _mm256_extracti128_si256(Bytes(x), 1));
  _mm_storeu_si64(to, _mm_packs_epi16(halves, halves));
#endif
}

// Four columns from `first` on: lane j of vector i holds `rows[j][first + i]`.
[[gnu::always_inline]] inline std::array<Floats, 4> load_columns(const float* const* rows,
                                                                 int first) {
  const auto piece = [&](int j) { return _mm_loadu_ps(rows[j] + first); };
  const auto every_fourth = [&](int j) {
    const __m256 low = _mm256_set_m128(piece(j + 4), piece(j));
#ifdef __AVX512BW__
    const __m512 three = _mm512_insertf32x4(_mm512_castps256_ps512(low), piece(j + 8), 2);
    return _mm512_insertf32x4(three, piece(j + 12), 3);
#else
    return low;
#endif
  };
  // What is left is to transpose each square of 4 by 4.
  const Floats p = every_fourth(0), q = every_fourth(1), r = every_fourth(2), s = every_fourth(3);
  const Floats a = MAGUS_SIMD(unpacklo_ps)(p, q), b = MAGUS_SIMD(unpackhi_ps)(p, q);
  const Floats c = MAGUS_SIMD(unpacklo_ps)(r, s), d = MAGUS_SIMD(unpackhi_ps)(r, s);
  return {MAGUS_SIMD(shuffle_ps)(a, c, 0x44), MAGUS_SIMD(shuffle_ps)(a, c, 0xEE),
          MAGUS_SIMD(shuffle_ps)(b, d, 0x44), MAGUS_SIMD(shuffle_ps)(b, d, 0xEE)};
}

// a * b + c, rounded once. For sums that two pieces of code must agree on: left to itself, a
// compiler may fuse one and not the other.
inline Floats fma(Floats a, Floats b, Floats c) { return MAGUS_SIMD(fmadd_ps)(a, b, c); }
inline Floats fma(float a, Floats b, Floats c) { return fma(splat(a), b, c); }

// Both return `b` if it is NaN, so that a broken model stays visible.
inline Floats max(Floats a, Floats b) { return MAGUS_SIMD(max_ps)(a, b); }
inline Floats min(Floats a, Floats b) { return MAGUS_SIMD(min_ps)(a, b); }
inline Floats abs(Floats x) { return Floats(Ints(x) & INT32_MAX); }
inline Ints nearest(Floats x) { return Ints(MAGUS_SIMD(cvtps_epi32)(x)); }
inline Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }

inline bool any_above(Floats x, float limit) {
#ifdef __AVX512BW__
  return _mm512_cmp_ps_mask(x, splat(limit), _CMP_GT_OQ);
#else
  return _mm256_movemask_ps(Floats(x > limit));
#endif
}

inline float sum_of_lanes(Floats x) {
  for (int distance = 1; distance < kLanes; distance *= 2) x += swap_lanes(x, distance);
  return x[0];
}

inline float max_of_lanes(Floats x) {
  for (int distance = 1; distance < kLanes; distance *= 2) x = max(x, swap_lanes(x, distance));
  return x[0];
}

// 2^x within 3e-6, for x up to 127. It stops at 2^-60, far above the slow denormals.
inline Floats exp2(Floats x) {
  x = max(splat(-60), x);
  const Ints whole = nearest(x);
  const Floats f = x - as_floats(whole);
  const Floats taylor =
      1 + f * (0.69314718f +
               f * (0.24022651f + f * (0.05550411f + f * (0.00961813f + f * 0.00133336f))));
  return taylor * Floats((whole + 127) << 23);
}

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

}  // namespace magus::cpu
