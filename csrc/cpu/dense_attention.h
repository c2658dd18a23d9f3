// A tower's attention, where all see all, with both products in 8 bits.
//
// Keys and values lose their mean first: the softmax ignores the one, and passes the other through.
// A query and a key have a scale each, values one for each channel, and the softmax's weights one
// for each query and block of keys. The lanes of a vector are queries.
#pragma once

#include <bit>
#include <numeric>
#include <span>
#include <vector>

#include "attention.h"
#include "simd.h"

namespace magus::cpu {

// One KV head of one group.
class DenseHead {
 public:
  static constexpr int kVectors = 2, kTileQueries = kVectors * kLanes;

  // With fewer keys, attention is a small share of a block's work.
  static bool suits(const Group& group) {
    return !group.mask && group.slots.empty() && group.rows.size() >= 128;
  }

  void pack(const AttentionLayer& layer, std::span<const std::int32_t> rows, int kv_head) {
    rows_ = rows, size_ = layer.heads.size, width_ = ceil_div(size_, kAtOnce) * kAtOnce;
    const int room = ceil_div(rows.size(), kAtOnce) * kAtOnce;
    const auto key = [&](int k) { return layer.kv[rows[k]] + kv_head * size_; };
    const auto value = [&](int k) { return key(k) + layer.heads.kv_width(); };

    keys_.assign(room * width_, 0), key_steps_.assign(room, 0), key_starts_.assign(room, 0);
    const std::vector<float> key_means = means(key);
    std::vector<float> centred(size_);
    for (int k = 0; k < std::ssize(rows); ++k) {
      std::transform(key(k), key(k) + size_, key_means.data(), centred.data(), std::minus());
      Code* codes = &keys_[k * width_];
      key_steps_[k] = round_row(centred.data(), codes, 0);
      key_starts_[k] = -kZero * std::reduce(codes, codes + size_, 0);
    }

    value_means_ = means(value), value_steps_.assign(size_, kLeastPeak);
    const float* mean = value_means_.data();
    float *steps = value_steps_.data(), *inverses = centred.data();
    for (int k = 0; k < std::ssize(rows); ++k) {
      const float* x = value(k);
      for (int d = 0; d < size_; ++d) steps[d] = std::max(steps[d], std::abs(x[d] - mean[d]));
    }
    for (int d = 0; d < size_; ++d) inverses[d] = 1 / (steps[d] /= kMaxCode);
    values_.assign(room / kPerWord * width_, 0);
    for (int k = 0, size = size_; k < std::ssize(rows); ++k) {
      const float* x = value(k);
      std::uint32_t* words = &values_[k / kPerWord * width_];
      for (int d = 0; d < size; ++d) {
        const std::make_unsigned_t<Code> code = rounded((x[d] - mean[d]) * inverses[d]);
        words[d] |= std::uint32_t(code) << k % kPerWord * kCodeBits;
      }
    }
  }

  void attend(const AttentionLayer& layer, int head, int tile) const {
    const int first = tile * kTileQueries, num_keys = rows_.size();
    const auto rows = rows_.subspan(first, std::min(kTileQueries, num_keys - first));
    rows.size() <= kLanes ? attend<1>(layer, head, rows) : attend<kVectors>(layer, head, rows);
  }

 private:
  // Without VNNI a product of bytes would saturate, so the same integers are held in 16 bits.
  using Code = std::conditional_t<kHasWideSums, std::int8_t, std::int16_t>;
  static constexpr int kCodeBits = 8 * sizeof(Code), kPerWord = 32 / kCodeBits;
  static constexpr int kMaxCode = 127, kZero = 128;  // of a query, whose codes are unsigned
  static constexpr int kAtOnce = kRegisters / 4;     // keys, or channels
  static constexpr int kBlockKeys = 64;
  static constexpr float kLogMaxWeight = 7.99f;  // in base 2, so that it rounds to a byte
  static constexpr float kLeastPeak = 1e-20f, kHidden = -1e30f;
  static constexpr float kRounder = 3 << 22;  // a sum with this has the integer in its last bits

  static int rounded(float x) { return std::bit_cast<int>(x + kRounder); }

  // 2^x within 0.2%, rounded to an integer.
  static Ints weight(Floats x) {
    x = max(splat(-2), x);
    const Floats whole = x + kRounder, f = x - (whole - kRounder);
    const Floats power = fma(fma(0.238429f, f, splat(0.703448f)), f, splat(1.000443f));
    return nearest(Floats(Ints(power) + (Ints(whole) << 23)));
  }

  template <class Row>
  std::vector<float> means(Row row) const {
    std::vector<float> sums(size_);
    for (int k = 0; k < std::ssize(rows_); ++k) combine(sums.data(), row(k), size_, std::plus());
    rescale(sums.data(), size_, 1.0f / rows_.size());
    return sums;
  }

  // Returns the step.
  float round_row(const float* x, Code* codes, int zero) const {
    const int size = size_;
    float peak = kLeastPeak;
#pragma omp simd reduction(max : peak)
    for (int d = 0; d < size; ++d) peak = std::max(peak, std::abs(x[d]));
    const float inverse = kMaxCode / peak;
    for (int d = 0; d < size; ++d) codes[d] = Code(rounded(x[d] * inverse + zero));
    return peak / kMaxCode;
  }

  template <int Vectors>
  void attend(const AttentionLayer& layer, int head, std::span<const std::int32_t> rows) const {
    const int num_words = width_ / kPerWord, num_keys = rows_.size();
    thread_local std::vector<Floats> scratch;
    thread_local std::vector<Code> codes;
    scratch.assign((width_ + num_words) * Vectors, Floats{}), codes.assign(width_, 0);
    const auto attended = reinterpret_cast<Floats(*)[Vectors]>(scratch.data());
    const auto queries = attended + width_;  // their bits are codes
    Floats steps[Vectors] = {}, peaks[Vectors], totals[Vectors] = {};
    for (int i = 0; i < std::ssize(rows); ++i) {
      const float step = round_row(layer.query_of(rows[i], head), codes.data(), kZero);
      steps[i / kLanes][i % kLanes] = step * layer.heads.scale_for_exp2();
      for (int j = 0; j < num_words; ++j) {
        std::memcpy(reinterpret_cast<float*>(queries[j]) + i, &codes[j * kPerWord], sizeof(float));
      }
    }

    std::fill_n(peaks, Vectors, splat(kHidden));
    for (int first = 0; first < num_keys; first += kBlockKeys) {
      const int count = std::min(kBlockKeys, num_keys - first);
      Floats scores[kBlockKeys][Vectors], weights[kBlockKeys / kPerWord][Vectors];
      for (int k = 0; k < count; k += kAtOnce) {
        Ints sums[kAtOnce * Vectors];
        MAGUS_UNROLL for (int i = 0; i < kAtOnce * Vectors; ++i) {
          sums[i] = Ints(splat_word(&key_starts_[first + k + i / Vectors]));
        }
        const Code* keys = &keys_[(first + k) * width_];
        add_dots(sums, num_words, queries,
                 [&](int i, int j) { return keys + i * width_ + j * kPerWord; });
        MAGUS_UNROLL for (int i = 0; i < kAtOnce * Vectors; ++i) {
          const int key = k + i / Vectors;
          scores[key][i % Vectors] = as_floats(sums[i]) * key_steps_[first + key];
        }
      }

      const int key_words = ceil_div(count, kPerWord);
      Floats decays[Vectors], shares[Vectors];
      for (int v = 0; v < Vectors; ++v) {
        // Not infinite, since a lane with no query has a step of zero.
        for (int k = count; k < key_words * kPerWord; ++k) scores[k][v] = splat(kHidden);
        Floats peak = splat(kHidden);
        for (int k = 0; k < count; ++k) peak = max(peak, scores[k][v]);
        peak *= steps[v];
        Ints total{};
        for (int j = 0; j < key_words; ++j) {
          Ints word{};
          MAGUS_UNROLL for (int i = 0; i < kPerWord; ++i) {
            const Ints code =
                weight(fma(scores[j * kPerWord + i][v], steps[v], kLogMaxWeight - peak));
            word |= code << i * kCodeBits, total += code;
          }
          weights[j][v] = Floats(word);
        }
        const Floats highest = max(peaks[v], peak);
        decays[v] = exp2(peaks[v] - highest), shares[v] = exp2(peak - highest);
        peaks[v] = highest, totals[v] = totals[v] * decays[v] + as_floats(total) * shares[v];
      }

      for (int d = 0; d < width_; d += kAtOnce) {
        Ints sums[kAtOnce * Vectors] = {};
        const std::uint32_t* values = &values_[first / kPerWord * width_ + d];
        add_dots(sums, key_words, weights, [&](int i, int j) { return values + j * width_ + i; });
        MAGUS_UNROLL for (int i = 0; i < kAtOnce * Vectors; ++i) {
          Floats& out = attended[d + i / Vectors][i % Vectors];
          out = fma(as_floats(sums[i]), shares[i % Vectors], out * decays[i % Vectors]);
        }
      }
    }

    for (int v = 0; v < Vectors; ++v) totals[v] = 1 / totals[v];
    for (int d = 0; d < size_; ++d) {
      for (int v = 0; v < Vectors; ++v) {
        attended[d][v] = attended[d][v] * totals[v] * value_steps_[d] + value_means_[d];
      }
    }
    for (int i = 0; i < std::ssize(rows); ++i) {
      float* out = layer.result_of(rows[i], head);
      for (int d = 0; d < size_; ++d) out[d] = attended[d][i / kLanes][i % kLanes];
    }
  }

  // Row i of `sums` gains, over all j, the dot products of lanes[j] with the word at word(i, j).
  template <int Vectors, class Word>
  [[gnu::always_inline]] static void add_dots(Ints* sums, int depth, Floats (*lanes)[Vectors],
                                              Word word) {
    for (int j = 0; j < depth; ++j) {
      MAGUS_UNROLL for (int i = 0; i < kAtOnce * Vectors; ++i) {
        sums[i] =
            add_exact_dot(sums[i], Bytes(lanes[j][i % Vectors]), splat_word(word(i / Vectors, j)));
      }
    }
  }

  std::span<const std::int32_t> rows_;
  int size_ = 0, width_ = 0;              // of a head, and that padded
  std::vector<Code> keys_;                // (keys, width)
  std::vector<std::uint32_t> values_;     // (keys / kPerWord, width)
  std::vector<std::int32_t> key_starts_;  // of a key's sums: they undo the queries' zero
  std::vector<float> key_steps_, value_steps_, value_means_;
};

}  // namespace magus::cpu
