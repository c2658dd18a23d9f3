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

inline float gumbel_noise(std::uint64_t seed, std::uint32_t token) {
  const auto mix = [](std::uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  };
  const std::uint32_t bits = mix(mix(token * 0x9E3779B1 ^ seed) ^ seed >> 32);
  return -std::log(-std::log(((bits >> 9) + 0.5f) / (1 << 23)));
}

// With no `mask`, all tokens are allowed.
inline int pick(std::span<const float> logits, float temperature, std::uint64_t seed,
                const std::int32_t* mask) {
  int best = kNoToken;
  float best_merit = -kInfinity;
  for (int first = 0, size = logits.size(); first < size; first += kLanes) {
    const int end = std::min(first + kLanes, size);
    const bool can_skip = !(temperature > 0) && end == first + kLanes;
    if (can_skip && !any_above(load<Floats>(&logits[first]), best_merit)) continue;
    for (int token = first; token < end; ++token) {
      float merit = logits[token];
      if (temperature > 0) merit = merit / temperature + gumbel_noise(seed, token);
      if (merit > best_merit && (!mask || mask[token / 32] >> token % 32 & 1)) [[unlikely]] {
        best = token, best_merit = merit;
      }
    }
  }
  return best;
}

}  // namespace magus::cpu
