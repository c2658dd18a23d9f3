// Picking a token and scoring it. magus_kernels/confidence.py has the contract and the twin.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <span>

#include "simd.h"

namespace magus::cpu {

constexpr int kNoToken = -1;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// NaN if any is NaN or +inf.
inline float log_sum_exp(std::span<const float> logits) {
  const int whole = logits.size() / kLanes * kLanes;
  Floats tail = splat(-kInfinity);
  for (int i = whole; i < std::ssize(logits); ++i) tail[i - whole] = logits[i];
  Floats peaks = tail;
  for (int i = 0; i < whole; i += kLanes) peaks = max(peaks, load<Floats>(&logits[i]));
  const float peak = max_of_lanes(peaks);

  constexpr int kRun = 32 * kLanes;  // a longer sum in fp32 would lose its small terms
  const auto share = [&](Floats x) { return exp2((x - peak) * std::numbers::log2e_v<float>); };
  double total = sum_of_lanes(share(tail));
  for (int first = 0; first < whole; first += kRun) {
    Floats sums{};
    for (int i = first; i < std::min(whole, first + kRun); i += kLanes) {
      sums += share(load<Floats>(&logits[i]));
    }
    total += sum_of_lanes(sums);
  }
  return peak + std::log(total);
}

// For each token from `first` on, a number between 0 and 1 that the seed decides.
inline Floats uniform_noise(std::uint64_t seed, int first) {
  using Words = std::uint32_t __attribute__((vector_size(sizeof(Bytes))));
  const auto mix = [](Words x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  };
  const std::uint32_t low = seed, high = seed >> 32;
  const Words bits = mix(mix(Words(lane_numbers() + first) * 0x9E3779B1 ^ low) ^ high);
  return (as_floats(Ints(bits >> 9)) + 0.5f) / (1 << 23);
}

inline float gumbel(float uniform) { return -std::log(-std::log(uniform)); }

// At least `gumbel` of each lane, which is at most -log(1 - uniform). The exponent bounds that.
inline Floats gumbel_ceiling(Floats uniform) {
  return as_floats(127 - (Ints(1 - uniform) >> 23)) * 0.7f;  // log 2, with room for rounding
}

// With no `mask`, all tokens are allowed. Only those that could win are looked at one by one.
inline int pick(std::span<const float> logits, float temperature, std::uint64_t seed,
                const std::int32_t* mask) {
  const bool samples = temperature > 0;
  int best = kNoToken;
  float best_merit = -kInfinity;
  for (int first = 0, size = logits.size(); first < size; first += kLanes) {
    const int end = std::min(first + kLanes, size);
    if (mask && !mask[first / 32]) continue;
    const Floats uniform = samples ? uniform_noise(seed, first) : Floats{};
    if (end == first + kLanes) {
      Floats ceiling = load<Floats>(&logits[first]);
      if (samples) ceiling = ceiling / temperature + gumbel_ceiling(uniform);
      if (!any_above(ceiling, best_merit)) continue;
    }
    for (int token = first; token < end; ++token) {
      if (mask && !(mask[token / 32] >> token % 32 & 1)) continue;
      float merit = logits[token];
      if (samples) merit = merit / temperature + gumbel(uniform[token - first]);
      if (merit > best_merit) best = token, best_merit = merit;
    }
  }
  return best;
}

}  // namespace magus::cpu
