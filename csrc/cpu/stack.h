// All the blocks of a transformer in one call: a decoder over its KV pool, or a tower's encoder.
#pragma once

#include <array>
#include <mutex>
#include <span>
#include <vector>

#include "attention.h"
#include "linear.h"
#include "team.h"

namespace magus::cpu {

struct Block {
  Linear qkv, attention_out, up, down;
};

// What a decoder's step has beyond an encoder's.
struct Decoding {
  const float *cos, *sin;  // (rows, head size / 2)
  float* pool;             // (2 * layers, capacity, kv heads, head size)
  std::ptrdiff_t capacity;
  const std::int32_t* new_slots;  // (rows), negative to keep nothing
};

class Stack {
 public:
  const std::vector<Block> blocks;
  const Heads heads;

  Stack(std::vector<Block> blocks, Heads heads) : blocks(std::move(blocks)), heads(heads) {}

  int hidden_size() const { return blocks[0].qkv.in_features; }

  // `out` gets the rows in `wanted`, which ascend.
  void run(int rows, Matrix in, std::span<const Group> groups, const Decoding* decoding,
           std::span<const std::int32_t> wanted, Matrix out, int num_threads) {
    std::vector<QueryTile> tiles;
    for (const Group& group : groups) {
      const int num_queries = group.rows.size() * heads.sharing();
      for (int first = 0; first < num_queries; first += QueryTile::kMaxQueries) {
        tiles.emplace_back(group, heads, first);
      }
    }

    const std::lock_guard lock(mutex_);
    const Block& shape = blocks[0];
    const Matrix x = room(0, rows, shape.down.out_width()),
                 qkv = room(1, rows, shape.qkv.out_width());
    const Matrix attended = room(2, rows, shape.attention_out.width);
    const Matrix inner = room(3, rows, shape.up.out_width());
    rounded_.resize(rows, std::max({shape.qkv.width, shape.attention_out.width, shape.down.width}));

    Team::run(num_threads, [&](Team& team) {
      team.for_each(rows, [&](int row) { std::copy_n(in[row], hidden_size(), x[row]); });
      int live = rows;
      for (int index = 0; const Block& block : blocks) {
        AttentionLayer layer{qkv, {}, {}, attended};
        block.qkv.run(team, rows, x, rounded_, qkv);
        if (decoding) {
          const std::ptrdiff_t size = decoding->capacity * heads.kv_width();
          layer.pool_keys = {decoding->pool + 2 * index * size, heads.kv_width()};
          layer.pool_values = {layer.pool_keys.data + size, heads.kv_width()};
          team.for_each(rows, [&](int row) { rotate_and_keep(*decoding, layer, row); });
        }
        team.for_each(heads.num_kv * tiles.size(), [&](int item) {
          tiles[item % tiles.size()].attend(layer, item / tiles.size());
        });
        if (++index == std::ssize(blocks) && std::ssize(wanted) < rows) {  // no KV is left to make
          live = wanted.size();
          team.for_each(2, [&](int which) { keep_rows(which ? x : attended, wanted); });
        }
        block.attention_out.run(team, live, attended, rounded_, x, /*adds=*/true);
        block.up.run(team, live, x, rounded_, inner);
        block.down.run(team, live, inner, rounded_, x, /*adds=*/true);
      }
      team.for_each(live, [&](int row) { std::copy_n(x[row], hidden_size(), out[row]); });
    });
  }

 private:
  Matrix room(int which, int rows, int width) {
    // An odd number of cache lines, or a column would crowd into a few of the cache's sets.
    constexpr int kLineFloats = kLineBytes / sizeof(float);
    const std::ptrdiff_t stride = (ceil_div(width, kLineFloats) | 1) * kLineFloats;
    std::vector<Floats>& buffer = buffers_[which];
    buffer.resize(std::max<std::size_t>(buffer.size(), rows * stride / kLanes));
    return {reinterpret_cast<float*>(buffer.data()), stride};
  }

  static void keep_rows(Matrix matrix, std::span<const std::int32_t> rows) {
    for (int to = 0; const int from : rows) {
      std::memmove(matrix[to++], matrix[from], matrix.stride * sizeof(float));
    }
  }

  void rotate_and_keep(const Decoding& decoding, const AttentionLayer& layer, int row) const {
    const int half = heads.size / 2;
    const float *cos = decoding.cos + row * half, *sin = decoding.sin + row * half;
    for (int head = 0; head < heads.num_queries + heads.num_kv; ++head) {
      float* x = layer.qkv[row] + head * heads.size;
#pragma omp simd
      for (int i = 0; i < half; ++i) {
        const float a = x[i], b = x[i + half];
        x[i] = a * cos[i] - b * sin[i], x[i + half] = b * cos[i] + a * sin[i];
      }
    }
    if (const int slot = decoding.new_slots[row]; slot >= 0) {
      const float* keys = layer.qkv[row] + heads.num_queries * heads.size;
      std::copy_n(keys, heads.kv_width(), layer.pool_keys[slot]);
      std::copy_n(keys + heads.kv_width(), heads.kv_width(), layer.pool_values[slot]);
    }
  }

  std::mutex mutex_;  // of the scratch, which is kept because fresh pages cost as much as their use
  std::array<std::vector<Floats>, 4> buffers_;
  Rounded rounded_;
};

}  // namespace magus::cpu
