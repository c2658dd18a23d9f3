// A tower's attention, where all see all, with both products in 8 bits.
//
// Keys and values lose their mean first: the softmax ignores the one, and passes the other through.
// A query and a key have a scale each, values one for each channel, and the softmax's weights one
// for each query and block of keys. The lanes of a vector are queries.
#pragma once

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
    rows_ = rows, size_ = layer.heads.size, width_ = ceil_div(size_, kLanes) * kLanes;
    const auto key = [&](int k) { return layer.kv[row_at(k)] + kv_head * size_; };
    pack_keys(key);
    pack_values([&](int k) { return key(k) + layer.heads.kv_width(); });
  }

  void attend(const AttentionLayer& layer, int head, int tile) const {
    const int first = tile * kTileQueries;
    std::ssize(rows_) - first <= kLanes ? attend<1>(layer, head, first)
                                        : attend<kVectors>(layer, head, first);
  }

 private:
  // Without VNNI a product of bytes would saturate, so the same integers are held in 16 bits.
  static constexpr int kCodeBits = kHasWideSums ? 8 : 16, kPerWord = 32 / kCodeBits;
  static constexpr int kMaxCode = 127, kZero = 128;  // of a query, whose codes are unsigned
  static constexpr int kAtOnce = kRegisters / 4;     // keys, or channels
  static constexpr int kBlockKeys = 64, kRowsAhead = 8;
  static constexpr float kLogMaxWeight = 7.99f;  // in base 2, so that it rounds to a byte
  static constexpr float kLeastPeak = 1e-20f, kHidden = -1e30f;
  static constexpr float kRounder = 3 << 22;  // a sum with this has the integer in its last bits

  // Past the end, the last one stands in.
  int row_at(int i) const { return rows_[std::min<std::size_t>(i, rows_.size() - 1)]; }
  int num_words() const { return ceil_div(size_, 4) * 4 / kPerWord; }  // of a query or a key

  // 2^x within 0.2%, rounded to an integer.
  static Ints weight(Floats x) {
    x = max(splat(-2), x);
    const Floats whole = x + kRounder, f = x - (whole - kRounder);
    const Floats power = fma(fma(0.238429f, f, splat(0.703448f)), f, splat(1.000443f));
    return nearest(Floats(Ints(power) + (Ints(whole) << 23)));
  }

  template <class Code>
  [[gnu::always_inline]] static Ints word_of(Code code) {
    Ints word = code(0);
    MAGUS_UNROLL for (int i = 1; i < kPerWord; ++i) word |= code(i) << i * kCodeBits;
    return word;
  }

  static Ints code_of(Floats x, int zero = 0) {
    return nearest(x + float(zero)) & ((1 << kCodeBits) - 1);
  }

  // This is the first to read the rows, which lie too far apart for the processor to foresee.
  template <class Row>
  std::vector<float> means(Row row) const {
    std::vector<float> sums(width_);
    for (int k = 0; k < std::ssize(rows_); ++k) {
      const float *x = row(k), *ahead = row(k + kRowsAhead);
      for (int d = 0; d < size_; d += kLanes) {
        __builtin_prefetch(ahead + d);
        store(&sums[d], load<Floats>(&sums[d]) + load_some(x + d, size_ - d));
      }
    }
    rescale(sums.data(), width_, 1.0f / rows_.size());
    return sums;
  }

  // Lane i of `words(j)` gets word j of `row(first + i)`, less `mean(d)`. Returns the steps.
  template <class Row, class Mean, class Words>
  Floats round_rows(Row row, int first, Mean mean, int zero, Words words) const {
    thread_local std::vector<Floats> scratch;
    scratch.resize(std::max<std::size_t>(scratch.size(), width_));
    Floats *channels = scratch.data(), peak = splat(kLeastPeak);
    const float* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) rows[i] = row(first + i);
    for (int d = 0; d < size_; d += 4) {  // up to 3 past a head; a stack's rows are padded
      const auto columns = load_columns(rows, d);
      MAGUS_UNROLL for (int j = 0; j < 4; ++j) {
        channels[d + j] = d + j < size_ ? columns[j] - mean(d + j) : Floats{};
        peak = max(peak, abs(channels[d + j]));
      }
    }
    const Floats inverse = kMaxCode / peak;
    for (int j = 0; j < num_words(); ++j, channels += kPerWord) {
      words(j) = word_of([&](int i) { return code_of(channels[i] * inverse, zero); });
    }
    return peak / kMaxCode;
  }

  template <class Row>
  void pack_keys(Row key) {
    const int num_vectors = ceil_div(rows_.size(), kLanes);
    keys_.resize(num_vectors * num_words());
    key_steps_.resize(num_vectors), key_starts_.resize(num_vectors);
    const std::vector<float> centre = means(key);
    const Bytes zeros = Bytes(word_of([](int) { return Ints{} + kZero; }));
    for (int v = 0; v < num_vectors; ++v) {
      Ints *words = &keys_[v * num_words()], sums{};
      key_steps_[v] = round_rows(
          key, v * kLanes, [&](int d) { return centre[d]; }, 0,
          [&](int j) -> Ints& { return words[j]; });
      for (int j = 0; j < num_words(); ++j) sums = add_exact_dot(sums, zeros, Bytes(words[j]));
      key_starts_[v] = -sums;
    }
  }

  template <class Row>
  void pack_values(Row value) {
    const int key_words = ceil_div(rows_.size(), kPerWord);
    value_means_ = means(value), value_steps_.resize(width_);
    values_.resize(width_ / kLanes * key_words);
    for (int d = 0; d < size_; d += kLanes) {
      const Floats mean = load<Floats>(&value_means_[d]);
      const auto centred = [&](int k) { return load_some(value(k) + d, size_ - d) - mean; };
      Floats peak = splat(kLeastPeak);
      for (int k = 0; k < std::ssize(rows_); ++k) peak = max(peak, abs(centred(k)));
      store(&value_steps_[d], peak / kMaxCode);
      const Floats inverse = kMaxCode / peak;
      for (int j = 0; j < key_words; ++j) {
        values_[d / kLanes * key_words + j] =
            word_of([&](int i) { return code_of(centred(j * kPerWord + i) * inverse); });
      }
    }
  }

  template <int Vectors>
  void attend(const AttentionLayer& layer, int head, int first_query) const {
    const int num_keys = rows_.size(), key_words = ceil_div(num_keys, kPerWord);
    thread_local std::vector<Floats> scratch;
    thread_local std::vector<Ints> codes;
    scratch.assign(width_ * Vectors, Floats{}), codes.resize(num_words() * Vectors);
    const auto attended = reinterpret_cast<Floats(*)[Vectors]>(scratch.data());
    const auto queries = reinterpret_cast<Ints(*)[Vectors]>(codes.data());
    const auto query = [&](int i) { return layer.query_of(row_at(i), head); };
    Floats steps[Vectors], peaks[Vectors], totals[Vectors] = {};
    for (int v = 0; v < Vectors; ++v) {
      steps[v] = layer.heads.scale_for_exp2() * round_rows(
                                                    query, first_query + v * kLanes,
                                                    [](int) { return 0.0f; }, kZero,
                                                    [&](int j) -> Ints& { return queries[j][v]; });
      peaks[v] = splat(kHidden);
    }

    for (int first = 0, fetched = 0; first < num_keys; first += kBlockKeys) {
      const int count = std::min(kBlockKeys, num_keys - first);
      Floats scores[kBlockKeys][Vectors], block_peaks[Vectors];
      std::fill_n(block_peaks, Vectors, splat(kHidden));
      for (int k = 0; k < count; k += kAtOnce) {
        for (const int end = std::min(fetched + 2, kTileQueries); fetched < end; ++fetched) {
          const int row = row_at(first_query + fetched);
          prefetch(layer.result_of(row, head)),
              prefetch(query(first_query + kTileQueries + fetched));
        }
        const int vector = (first + k) / kLanes, lane = k % kLanes;
        Ints sums[kAtOnce * Vectors];
        MAGUS_UNROLL for (int i = 0; i < kAtOnce * Vectors; ++i) {
          sums[i] = Ints(splat_word(words_of(key_starts_[vector]) + lane + i / Vectors));
        }
        add_dots(sums, num_words(), queries, words_of(keys_[vector * num_words()]) + lane);
        MAGUS_UNROLL for (int i = 0; i < kAtOnce * Vectors; ++i) {
          const Floats step = Floats(splat_word(words_of(key_steps_[vector]) + lane + i / Vectors));
          const Floats score = scores[k + i / Vectors][i % Vectors] = as_floats(sums[i]) * step;
          block_peaks[i % Vectors] = max(block_peaks[i % Vectors], score);
        }
      }

      const int num_weights = ceil_div(count, kPerWord);
      const Bytes ones = Bytes(word_of([](int) { return Ints{} + 1; }));
      Ints weights[kBlockKeys / kPerWord][Vectors];
      Floats decays[Vectors], shares[Vectors];
      for (int v = 0; v < Vectors; ++v) {
        const Floats peak = block_peaks[v] * steps[v], shift = kLogMaxWeight - peak;
        for (int k = count; k < num_weights * kPerWord; ++k) scores[k][v] = splat(kHidden);
        Ints total{};
        for (int j = 0; j < num_weights; ++j) {
          weights[j][v] = word_of(
              [&](int i) { return weight(fma(scores[j * kPerWord + i][v], steps[v], shift)); });
          total = add_exact_dot(total, Bytes(weights[j][v]), ones);
        }
        const Floats highest = max(peaks[v], peak);
        decays[v] = exp2(peaks[v] - highest), shares[v] = exp2(peak - highest);
        peaks[v] = highest, totals[v] = totals[v] * decays[v] + as_floats(total) * shares[v];
      }

      for (int d = 0; d < size_; d += kAtOnce) {
        Ints sums[kAtOnce * Vectors] = {};
        const Ints& values = values_[d / kLanes * key_words + first / kPerWord];
        add_dots(sums, num_weights, weights, words_of(values) + d % kLanes);
        MAGUS_UNROLL for (int i = 0; i < kAtOnce * Vectors; ++i) {
          Floats& out = attended[d + i / Vectors][i % Vectors];
          out = fma(as_floats(sums[i]), shares[i % Vectors], out * decays[i % Vectors]);
        }
      }
    }

    for (int v = 0; v < Vectors; ++v) {
      const int first = first_query + v * kLanes, count = std::min(kLanes, num_keys - first);
      const Floats inverses = 1 / totals[v];
      for (int d = 0; d < size_; d += kLanes) {
        const float* channels[kLanes];
        for (int j = 0; j < kLanes; ++j)
          channels[j] = reinterpret_cast<float*>(&attended[d + j][v]);
        const Floats step = load<Floats>(&value_steps_[d]), mean = load<Floats>(&value_means_[d]);
        for (int i = 0; i < count; i += 4) {
          const auto results = load_columns(channels, i);
          MAGUS_UNROLL for (int j = 0; j < 4; ++j) {
            if (i + j >= count) break;
            store_some(layer.result_of(rows_[first + i + j], head) + d, size_ - d,
                       fma(results[j] * inverses[i + j], step, mean));
          }
        }
      }
    }
  }

  void prefetch(const float* head) const {
    for (int d = 0; d < size_; d += kLineBytes / sizeof(float)) __builtin_prefetch(head + d, 0, 2);
  }

  template <class Vector>
  static const std::int32_t* words_of(const Vector& x) {
    return reinterpret_cast<const std::int32_t*>(&x);
  }

  // Row i of `sums` gains, over all j, the dot products of lanes[j] with words[j * kLanes + i].
  template <int Vectors>
  [[gnu::always_inline]] static void add_dots(Ints* sums, int depth, const Ints (*lanes)[Vectors],
                                              const std::int32_t* words) {
    for (int j = 0; j < depth; ++j, words += kLanes) {
      MAGUS_UNROLL for (int i = 0; i < kAtOnce * Vectors; ++i) {
        sums[i] =
            add_exact_dot(sums[i], Bytes(lanes[j][i % Vectors]), splat_word(words + i / Vectors));
      }
    }
  }

  std::span<const std::int32_t> rows_;
  int size_ = 0, width_ = 0;      // of a head, and that in whole vectors
  std::vector<Ints> keys_;        // (keys / kLanes, words), with a key in each lane
  std::vector<Ints> key_starts_;  // of a key's sums: they undo the queries' zero
  std::vector<Floats> key_steps_;
  std::vector<Ints> values_;  // (width / kLanes, keys / kPerWord), with a channel in each lane
  std::vector<float> value_steps_, value_means_;
};

}  // namespace magus::cpu
