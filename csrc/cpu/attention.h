// Attention of siblings over the slots that they share, in fp32 and with an online softmax.
//
// The lanes of a vector are queries, and keys and values are broadcast. So those are read where
// they lie in the pool, once for a whole tile of queries, and the softmax never crosses lanes.
// A lone branch has too few queries to fill the lanes, which then hold keys, and later channels.
//
// Batch invariance. Either way, a query goes through the same roundings in the same order. A score
// adds up the channels one by one, and a result the keys, in the order of their depth. The softmax
// rescales at fixed depths. A key that only others see has a weight of exactly zero.
#pragma once

#include <span>
#include <vector>

#include "elementwise.h"
#include "linear.h"
#include "simd.h"

namespace magus::cpu {

struct Heads {
  int num_queries, num_kv, size;
  float scale;    // of the scores
  bool is_gated;  // each query is followed by a sigmoid gate for its result

  int sharing() const { return num_queries / num_kv; }
  int kv_width() const { return num_kv * size; }
  int query_stride() const { return is_gated ? 2 * size : size; }
  float scale_for_exp2() const { return std::numbers::log2e_v<float> * scale; }
};

// Channels i and i + size of a head turn together, and those from 2 * size on do not turn.
struct Rope {
  const float *cos, *sin;  // (rows, size)
  int size;

  void turn(int row, float* x) const {
    const float *c = cos + row * size, *s = sin + row * size;
#pragma omp simd
    for (int i = 0; i < size; ++i) {
      const float a = x[i], b = x[i + size];
      x[i] = a * c[i] - b * s[i], x[i + size] = b * c[i] + a * s[i];
    }
  }
};

// As `magus_engines.layers.step.Group`. With no mask, all see all.
struct Group {
  std::span<const std::int32_t> rows, slots;
  const bool* mask;            // (rows, slots + rows)
  const std::int32_t* depths;  // (slots + rows); with none, the keys are one sequence
};

// One layer's keys, or its values. A lone query streams through them if a head's slots are
// adjacent.
struct KvPool {
  float* data;
  int num_heads, head_size;
  std::ptrdiff_t slot_stride, head_stride;

  float* at(int slot, int head) const { return data + slot * slot_stride + head * head_stride; }
};

// Where one layer's attention reads and writes.
struct AttentionLayer {
  Heads heads;
  Matrix queries, kv;
  KvPool pool_keys, pool_values;
  Matrix out;

  float* query_of(int row, int head) const { return queries[row] + head * heads.query_stride(); }
  float* result_of(int row, int head) const { return out[row] + head * heads.size; }

  void turn(int row, Rope rope, bool with_keys) const {
    for (int i = 0; i < heads.num_queries; ++i) rope.turn(row, query_of(row, i));
    for (int i = 0; with_keys && i < heads.num_kv; ++i) rope.turn(row, kv[row] + i * heads.size);
  }

  void keep(int row, int slot) const {
    for (int i = 0; slot >= 0 && i < heads.num_kv; ++i) {
      const float* key = kv[row] + i * heads.size;
      std::copy_n(key, heads.size, pool_keys.at(slot, i));
      std::copy_n(key + heads.kv_width(), heads.size, pool_values.at(slot, i));
    }
  }

  void gate(int row) const {
    for (int i = 0; i < heads.num_queries; ++i) {
      combine(result_of(row, i), query_of(row, i) + heads.size, heads.size, times_sigmoid);
    }
  }
};

// Up to 64 queries of one group, each a (row, query head of the KV head). Like layers share it.
class QueryTile {
 public:
  static constexpr int kMaxVectors = kRegisters / 8;
  static constexpr int kMaxQueries = kMaxVectors * kLanes;

  QueryTile(const Group& group, int sharing, int first_query) {
    const int num_slots = group.slots.size(), num_rows = group.rows.size();
    const int last_query = std::min(first_query + kMaxQueries, num_rows * sharing);
    const int num_keys = num_slots + num_rows;
    std::vector<std::uint64_t> hidden_from(num_keys);
    for (int query = first_query; query < last_query; ++query) {
      const std::size_t row = query / sharing;
      for (int key = 0; group.mask && key < num_keys; ++key) {
        hidden_from[key] |= std::uint64_t(!group.mask[row * num_keys + key]) << queries_.size();
      }
      queries_.push_back({group.rows[row], query % sharing});
    }
    for (int key = 0; key < num_keys; ++key) {
      if (std::popcount(hidden_from[key]) == std::ssize(queries_)) continue;
      const bool is_cached = key < num_slots;
      const int index = is_cached ? group.slots[key] : group.rows[key - num_slots];
      keys_.push_back({index, group.depths ? group.depths[key] : key, is_cached, hidden_from[key]});
    }
    if (!std::ranges::is_sorted(keys_, {}, &Key::depth)) {
      std::ranges::stable_sort(keys_, {}, &Key::depth);
    }
    for (int k = 0; k < std::ssize(keys_); ++k) {
      if (k == 0 || keys_[k].depth / kBlockDepth != keys_[k - 1].depth / kBlockDepth) {
        blocks_.push_back({k, 0});
      }
      largest_block_ = std::max(largest_block_, ++blocks_.back().count);
    }
  }

  void attend(const AttentionLayer& layer, int kv_head) const {
    if (queries_.size() <= kFewQueries && layer.heads.size % (2 * kLanes) == 0) {
      return attend_few<kFewQueries>(layer, kv_head);
    }
    attend_many<kMaxVectors>(layer, kv_head);
  }

 private:
  static constexpr int kFewQueries = 4;
  static constexpr int kBlockDepth = 48;  // the scores of as many keys stay in the L1 cache
  static constexpr int kKeysAhead = 16;
  static constexpr float kHidden = -1e30f;

  struct Query {
    int row, head;
  };
  struct Key {
    int index;  // a slot of the pool, or a row of the step
    int depth;
    bool is_cached;
    std::uint64_t hidden_from;  // a bit for each query
  };
  struct Block {  // the keys of all branches within `kBlockDepth` depths
    int first, count;
  };

  static Floats weight(Floats score, Floats peak) {
    return score == kHidden ? Floats{} : exp2(score - peak);
  }

  template <int Queries>
  void attend_few(const AttentionLayer& layer, int kv_head) const {
    if constexpr (Queries > 1) {
      if (queries_.size() < Queries) return attend_few<Queries - 1>(layer, kv_head);
    }
    const int size = layer.heads.size, room = ceil_div(largest_block_, kLanes) * kLanes;
    thread_local std::vector<float> scratch;
    thread_local std::vector<const float*> values;
    scratch.resize(Queries * (size + room)), values.resize(room);
    const auto queries = reinterpret_cast<float (*)[Queries]>(scratch.data());
    float *scores[Queries], *attended[Queries], peaks[Queries], totals[Queries] = {};
    for (int i = 0; i < Queries; ++i) {
      const float *query = query_of(layer, i, kv_head), scale = layer.heads.scale_for_exp2();
      for (int d = 0; d < size; ++d) queries[d][i] = query[d] * scale;
      scores[i] = &scratch[Queries * size + i * room], peaks[i] = kHidden;
      std::fill_n(attended[i] = result_of(layer, i, kv_head), size, 0.0f);
    }

    int fetched = 0;
    const int fetches_per_step = ceil_div(kLanes * kLanes, size);
    while (fetched < kLanes + kKeysAhead) prefetch(layer, fetched++, kv_head);
    for (const auto [first, count] : blocks_) {
      for (int k = 0; k < count; k += kLanes) {
        const float* keys[kLanes];
        for (int j = 0; j < kLanes; ++j) {
          std::tie(keys[j], values[k + j]) = locate(layer, first + k + j, kv_head);
        }
        Floats dots[Queries] = {};
        for (int d = 0; d < size; d += kLanes) {
          const int end = std::min(fetched + fetches_per_step, first + k + 2 * kLanes + kKeysAhead);
          while (fetched < end) prefetch(layer, fetched++, kv_head);
          _Pragma("GCC unroll 1") for (int at = d; at < d + kLanes; at += 4) {
            const auto channels = load_columns(keys, at);
            MAGUS_UNROLL for (int j = 0; j < 4; ++j) {
              MAGUS_UNROLL for (int i = 0; i < Queries; ++i) {
                dots[i] = fma(queries[at + j][i], channels[j], dots[i]);
              }
            }
          }
        }
        MAGUS_UNROLL for (int i = 0; i < Queries; ++i) {
          store(scores[i] + k, lane_numbers() + k < count ? dots[i] : splat(kHidden));
        }
      }
      for (int k = 0; k < count; ++k) {
        for (auto bits = keys_[first + k].hidden_from; bits; bits &= bits - 1) {
          scores[std::countr_zero(bits)][k] = kHidden;
        }
      }

      float decays[Queries];
      for (int i = 0; i < Queries; ++i) {
        Floats peak = splat(peaks[i]);
        for (int k = 0; k < count; k += kLanes) peak = max(peak, load<Floats>(scores[i] + k));
        peak = splat(max_of_lanes(peak));
        for (int k = 0; k < count; k += kLanes) {
          store(scores[i] + k, weight(load<Floats>(scores[i] + k), peak));
        }
        decays[i] = exp2(peaks[i] - peak)[0], peaks[i] = peak[0];
      }
      float block_totals[Queries] = {};
      for (int k = 0; k < count; ++k) {
        MAGUS_UNROLL for (int i = 0; i < Queries; ++i) block_totals[i] += scores[i][k];
      }
      for (int i = 0; i < Queries; ++i) totals[i] = std::fma(totals[i], decays[i], block_totals[i]);

      for (int d = 0; d < size; d += 2 * kLanes) {
        Floats sums[2 * Queries];
        MAGUS_UNROLL for (int i = 0; i < 2 * Queries; ++i) {
          sums[i] = load<Floats>(attended[i / 2] + d + i % 2 * kLanes) * decays[i / 2];
        }
        for (int k = 0; k < count; ++k) {
          MAGUS_UNROLL for (int i = 0; i < 2 * Queries; ++i) {
            sums[i] = fma(scores[i / 2][k], load<Floats>(values[k] + d + i % 2 * kLanes), sums[i]);
          }
        }
        MAGUS_UNROLL for (int i = 0; i < 2 * Queries; ++i) {
          store(attended[i / 2] + d + i % 2 * kLanes, sums[i]);
        }
      }
    }
    for (int i = 0; i < Queries; ++i) rescale(attended[i], size, 1 / totals[i]);
  }

  template <int Vectors>
  void attend_many(const AttentionLayer& layer, int kv_head) const {
    if constexpr (Vectors > 1) {
      if (queries_.size() <= (Vectors - 1) * kLanes)
        return attend_many<Vectors - 1>(layer, kv_head);
    }
    using Lanes = Floats[Vectors];
    constexpr int kKeysAtOnce = 8 * Vectors < kRegisters ? 8 : 6;
    constexpr int kChannelsAtOnce = 8 * Vectors < kRegisters ? 8 : 4;
    const int size = layer.heads.size, num_queries = queries_.size();
    const int room = largest_block_ + kKeysAtOnce;

    thread_local std::vector<Floats> scratch;
    thread_local std::vector<const float*> addresses;
    scratch.resize((2 * size + room) * Vectors), addresses.resize(2 * room);
    std::fill_n(scratch.data(), 2 * size * Vectors, Floats{});
    Lanes *queries = reinterpret_cast<Lanes*>(scratch.data()), *attended = queries + size,
          *scores = attended + size;
    const float **keys = addresses.data(), **values = keys + room;
    for (int i = 0; i < num_queries; ++i) {
      const float *query = query_of(layer, i, kv_head), scale = layer.heads.scale_for_exp2();
      for (int d = 0; d < size; ++d) queries[d][i / kLanes][i % kLanes] = query[d] * scale;
    }

    Lanes peaks, totals = {};
    std::fill_n(peaks, Vectors, splat(kHidden));
    for (const auto [first, count] : blocks_) {
      for (int k = 0; k < ceil_div(count, kKeysAtOnce) * kKeysAtOnce; ++k) {
        std::tie(keys[k], values[k]) = locate(layer, first + k, kv_head);
      }
      for (int k = 0; k < count; k += kKeysAtOnce) {
        for (int i = k; i < k + kKeysAtOnce; ++i) prefetch(layer, first + i + kKeysAhead, kv_head);
        std::memset(scores + k, 0, kKeysAtOnce * sizeof(Lanes));
        add_products<kKeysAtOnce>(scores + k, size, queries,
                                  [&](int i, int d) { return keys[k + i][d]; });
      }

      for (int v = 0; v < Vectors; ++v) {
        Floats peak = peaks[v], total{};
        for (int k = 0; k < count; ++k) {
          if (const std::int32_t hidden_from = keys_[first + k].hidden_from >> v * kLanes) {
            scores[k][v] = (1 << lane_numbers()) & hidden_from ? splat(kHidden) : scores[k][v];
          }
          peak = max(peak, scores[k][v]);
        }
        for (int k = 0; k < count; ++k) total += scores[k][v] = weight(scores[k][v], peak);
        const Floats decay = exp2(peaks[v] - peak);
        peaks[v] = peak, totals[v] = fma(totals[v], decay, total);
        for (int d = 0; d < size; ++d) attended[d][v] *= decay;
      }

      for (int from = 0; from < count; from += kBlockDepth) {  // all branches' would outgrow L1
        const int length = std::min(kBlockDepth, count - from);
        int d = 0;
        const auto value = [&](int i, int k) { return values[from + k][d + i]; };
        for (; d + kChannelsAtOnce <= size; d += kChannelsAtOnce) {
          add_products<kChannelsAtOnce>(attended + d, length, scores + from, value);
        }
        for (; d < size; ++d) add_products<1>(attended + d, length, scores + from, value);
      }
    }

    for (int i = 0; i < num_queries; ++i) {
      float* out = result_of(layer, i, kv_head);
      const float share = 1 / totals[i / kLanes][i % kLanes];
      for (int d = 0; d < size; ++d) out[d] = attended[d][i / kLanes][i % kLanes] * share;
    }
  }

  float* query_of(const AttentionLayer& layer, int i, int kv_head) const {
    return layer.query_of(queries_[i].row, kv_head * layer.heads.sharing() + queries_[i].head);
  }

  float* result_of(const AttentionLayer& layer, int i, int kv_head) const {
    return layer.result_of(queries_[i].row, kv_head * layer.heads.sharing() + queries_[i].head);
  }

  // A key and its value. Past the end, the last ones stand in.
  std::pair<const float*, const float*> locate(const AttentionLayer& layer, int i,
                                               int kv_head) const {
    const Key& key = keys_[std::min<std::size_t>(i, keys_.size() - 1)];
    if (key.is_cached) {
      return {layer.pool_keys.at(key.index, kv_head), layer.pool_values.at(key.index, kv_head)};
    }
    const float* fresh = layer.kv[key.index] + kv_head * layer.heads.size;
    return {fresh, fresh + layer.heads.kv_width()};
  }

  [[gnu::always_inline]] void prefetch(const AttentionLayer& layer, int i, int kv_head) const {
    const auto [key, value] = locate(layer, i, kv_head);
    for (int d = 0; d < layer.heads.size; d += kLineBytes / sizeof(float)) {
      __builtin_prefetch(key + d, 0, 2), __builtin_prefetch(value + d, 0, 2);
    }
  }

  // out[i] += scalar(i, j) * lanes[j], summed over j.
  template <int Rows, int Vectors, class Scalar>
  static void add_products(Floats (*out)[Vectors], int depth, Floats (*lanes)[Vectors],
                           Scalar scalar) {
    Floats sums[Rows * Vectors];
    MAGUS_UNROLL for (int i = 0; i < Rows * Vectors; ++i) sums[i] = out[i / Vectors][i % Vectors];
    for (int j = 0; j < depth; ++j) {
      MAGUS_UNROLL for (int i = 0; i < Rows * Vectors; ++i) {
        sums[i] = fma(scalar(i / Vectors, j), lanes[j][i % Vectors], sums[i]);
      }
    }
    MAGUS_UNROLL for (int i = 0; i < Rows * Vectors; ++i) out[i / Vectors][i % Vectors] = sums[i];
  }

  std::vector<Query> queries_;
  std::vector<Key> keys_;  // those that any of the queries sees, by depth
  std::vector<Block> blocks_;
  int largest_block_ = 0;
};

}  // namespace magus::cpu
