// A product's input on its way to 8 bits: the norm, the rotation, and a step for each row.
// magus_kernels/native.py explains the rotation, and has the twin.
#pragma once

#include <bit>
#include <cmath>
#include <utility>
#include <vector>

#include "elementwise.h"
#include "simd.h"

namespace magus::cpu {

constexpr int kTileRows = kRegisters == 32 ? 12 : 6;  // as many as leave the sums in registers
constexpr int kRunChannels = 32;                      // whose products are summed in 16 bits
constexpr float kMaxInputLength = 158;                // see "Sums of 16 bits" in native.py

// Room for a product's rounded input. A tile's rows are interleaved by runs, so that one pointer
// reaches them all.
class Rounded {
 public:
  struct Run {
    std::int8_t codes[kTileRows][kRunChannels];
    std::int32_t starts[kTileRows];  // of its sums: they undo the 128 that makes weights unsigned
  };

  void resize(int rows, int width) {
    runs_per_row_ = width / kRunChannels;
    runs_.resize(ceil_div(rows, kTileRows) * runs_per_row_);
    scales.resize(rows);
  }

  Run* runs_of(int row) { return &runs_[row / kTileRows * runs_per_row_]; }

  std::vector<float> scales;

 private:
  std::vector<Run> runs_;
  std::size_t runs_per_row_ = 0;
};

enum class Norm { kNone, kRms, kLayer };

struct Rounding {
  int in_features, width;    // `width` is the inputs, padded to whole groups
  const float* gains;        // (width)
  const float* block_mixer;  // (blocks, blocks), with the scale of both transforms
  Norm norm;
  float norm_eps;

  static constexpr int kGroupChannels = 64;  // the smallest block

  int hadamard_size() const { return 1 << std::countr_zero(unsigned(width)); }

  // Meanwhile it fetches `next`, which is as a rule what this thread rounds next.
  void round_row(const float* in, const float* next, Rounded& rounded, int row) const {
    const int count = width / kLanes, block = hadamard_size() / kLanes;
    thread_local std::vector<Floats> scratch;
    scratch.resize(std::max<std::size_t>(scratch.size(), 2 * count));
    Floats *x = scratch.data(), *mixed = x + count;

    // A fast Hadamard transform of each block, then a small dense one across the blocks.
    const float inverse_deviation = transform_groups(in, x);
    int distance = kGroup;
    for (; 4 * distance <= block; distance *= 4) transform<4>(x, count, distance);
    if (distance < block) transform<2>(x, count, distance);
    const float peak = mix_blocks(x, next, mixed);

    const float step = (kHasWideSums ? peak / 127 : step_for_short_sums(mixed, peak)) + 1e-30f;
    rounded.scales[row] = step * inverse_deviation;
    write_codes(mixed, 1 / step, rounded.runs_of(row), row % kTileRows);
  }

 private:
  static constexpr int kGroup = kGroupChannels / kLanes, kRun = kRunChannels / kLanes;  // vectors

  template <int Count>
  [[gnu::always_inline]] static void butterflies(Floats (&x)[Count]) {
    MAGUS_UNROLL for (int distance = 1; distance < Count; distance *= 2) {
      MAGUS_UNROLL for (int i = 0; i < Count; ++i) {
        if (i & distance) continue;
        const Floats a = x[i], b = x[i + distance];
        x[i] = a + b, x[i + distance] = a - b;
      }
    }
  }

  float mean_of(const float* in) const {
    Floats sums[kGroup] = {};
    for (int at = 0; at < width; at += kGroupChannels) {
      MAGUS_UNROLL for (int i = 0; i < kGroup; ++i) {
        sums[i] += load_some(in + at + i * kLanes, in_features - at - i * kLanes);
      }
    }
    for (int i = 1; i < kGroup; ++i) sums[0] += sums[i];
    return sum_of_lanes(sums[0]) / in_features;
  }

  // The norm's mean, the gains, and the transform within each group. Returns what is left of the
  // norm: a factor.
  float transform_groups(const float* in, Floats* __restrict out) const {
    const float mean = norm == Norm::kLayer ? mean_of(in) : 0;
    Floats squares[2] = {};
    for (int first = 0; first < width; first += kGroupChannels) {
      Floats x[kGroup];
      MAGUS_UNROLL for (int i = 0; i < kGroup; ++i) {
        const int at = first + i * kLanes, left = in_features - at;
        x[i] = load_some(in + at, left) - mean;
        if (left < kLanes) [[unlikely]]
          x[i] = lane_numbers() < left ? x[i] : Floats{};
        squares[i % 2] += x[i] * x[i];
        x[i] *= load<Floats>(gains + at);
        MAGUS_UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
          const Floats signs = lane_numbers() & distance ? splat(-1) : splat(1);
          x[i] = fma(x[i], signs, swap_lanes(x[i], distance));
        }
      }
      butterflies(x);
      MAGUS_UNROLL for (int i = 0; i < kGroup; ++i)* out++ = x[i];
    }
    if (norm == Norm::kNone) return 1;
    return 1 / std::sqrt(sum_of_lanes(squares[0] + squares[1]) / in_features + norm_eps);
  }

  template <int Radix>
  static void transform(Floats* x, int count, int distance) {
    for (int start = 0; start < count; start += Radix * distance) {
      for (int at = start; at < start + distance; ++at) {
        Floats some[Radix];
        MAGUS_UNROLL for (int i = 0; i < Radix; ++i) some[i] = x[at + i * distance];
        butterflies(some);
        MAGUS_UNROLL for (int i = 0; i < Radix; ++i) x[at + i * distance] = some[i];
      }
    }
  }

  // Returns the largest magnitude.
  float mix_blocks(const Floats* x, const float* next, Floats* __restrict out) const {
    const int block = hadamard_size() / kLanes, num_blocks = width / hadamard_size();
    Floats peaks[kGroup] = {};
    for (int to = 0; to < num_blocks; ++to) {
      for (int at = 0; at < block; at += kGroup) {
        Floats sums[kGroup] = {};
        for (int from = 0; from < num_blocks; ++from) {
          const float weight = block_mixer[to * num_blocks + from];
          MAGUS_UNROLL for (int i = 0; i < kGroup; ++i) {
            sums[i] = fma(weight, x[from * block + at + i], sums[i]);
          }
        }
        MAGUS_UNROLL for (int i = 0; i < kGroup; ++i, next += kLanes) {
          __builtin_prefetch(next, 0, 2);
          peaks[i] = max(peaks[i], abs(*out++ = sums[i]));
        }
      }
    }
    for (int i = 1; i < kGroup; ++i) peaks[0] = max(peaks[0], peaks[i]);
    return max_of_lanes(peaks[0]);
  }

  // Lanes 0 and 2 get the sums over the channels that go into each half of a 32-bit sum.
  static Floats sum_by_half(Floats x) {
    x += swap_lanes(x, 1);
    for (int distance = 4; distance < kLanes; distance *= 2) x += swap_lanes(x, distance);
    return x;
  }

  // The finest with which no sum of 16 bits can overflow.
  float step_for_short_sums(const Floats* x, float peak) const {
    Floats peaks = splat(peak), longest{};
    for (int run = 0; run < width / kRunChannels; ++run) {
      Floats squares{};
      MAGUS_UNROLL for (int i = 0; i < kRun; ++i, ++x) {
        peaks = max(peaks, abs(*x + swap_lanes(*x, 1)));
        squares += *x * *x;
      }
      longest = max(longest, sum_by_half(squares));
    }
    return std::max(max_of_lanes(peaks) / 127, std::sqrt(max_of_lanes(longest)) / kMaxInputLength);
  }

  void write_codes(const Floats* x, float inverse_step, Rounded::Run* runs, int own) const {
    Ints sums{};
    for (int run = 0, num_runs = width / kRunChannels; run < num_runs; ++run) {
      MAGUS_UNROLL for (int i = 0; i < kRun; ++i) {
        // NaN gets a code in range, so that no sum overflows. It lives on in the scale.
        const Ints codes = nearest(max(*x++ * inverse_step, splat(-127)));
        store_bytes(runs[run].codes[own] + i * kLanes, codes);
        sums += codes;
      }
      if constexpr (!kHasWideSums) {
        const Ints starts = nearest(-128 * sum_by_half(as_floats(std::exchange(sums, Ints{}))));
        runs[run].starts[own] = (starts[0] & 0xFFFF) | starts[2] << 16;
      }
    }
    if constexpr (kHasWideSums) runs->starts[own] = -128 * int(sum_of_lanes(as_floats(sums)));
  }
};

}  // namespace magus::cpu
