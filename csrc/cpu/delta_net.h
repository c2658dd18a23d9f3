// Gated DeltaNet in fp32. magus_kernels/delta_net.py has its formulas and its twin.
//
// The columns of a head's state never meet, so a strip of them stays in the L1 cache while all of a
// chunk's tokens pass. That takes four multiplications for each number of the state and token,
// about as many as the form by blocks, and gives the same bits wherever chunks end.
#pragma once

#include <span>
#include <vector>

#include "elementwise.h"
#include "linear.h"
#include "team.h"

namespace magus::cpu {

constexpr int kNoState = -1;

struct Chunk {
  std::int32_t first_row, num_rows, read, write;
};

// Where one layer reads and writes. The matrices of the pools have a row for each state.
struct DeltaNetLayer {
  Matrix projected;  // q, k and v, then z, b and a. The result replaces z.
  Matrix mixed;      // room for q, k and v after the convolution
  Matrix conv, recurrent;
};

struct DeltaNet {
  int num_key_heads, key_size;
  std::vector<float> taps;            // (conv width, channels)
  std::vector<float> rates, dt_bias;  // (value heads)
  std::vector<float> gains;           // (value size)
  float norm_eps;

  int num_heads() const { return rates.size(); }
  int value_size() const { return gains.size(); }
  int key_width() const { return num_key_heads * key_size; }
  int value_width() const { return num_heads() * value_size(); }
  int channels() const { return 2 * key_width() + value_width(); }
  int history() const { return taps.size() / channels() - 1; }

  // The chunks lie end to end.
  void run(Team& team, int rows, std::span<const Chunk> chunks, const DeltaNetLayer& layer) const {
    team.for_each(rows, [&](int row) {
      const Chunk& chunk = std::ranges::upper_bound(chunks, row, {}, &Chunk::first_row)[-1];
      convolve(layer, chunk, row - chunk.first_row);
    });
    // Head by head, so that no thread's run of items holds all of a long chunk.
    team.for_each((num_heads() + 1) * chunks.size(), [&](int item) {
      const Chunk& chunk = chunks[item % chunks.size()];
      const int head = item / chunks.size();
      head < num_heads() ? advance_head(layer, chunk, head) : keep_inputs(layer, chunk);
    });
  }

 private:
  static constexpr int kStripVectors = kRegisters / 8;
  static constexpr float kL2Eps = 1e-6f;
  static constexpr float kMinLogDecay = -40;  // far above the slow denormals

  struct Gates {
    float decay, share;
  };

  // A negative token lies before the chunk. Null stands for zeros.
  const float* input(const DeltaNetLayer& layer, const Chunk& chunk, int token) const {
    if (token >= 0) return layer.projected[chunk.first_row + token];
    if (chunk.read == kNoState) return nullptr;
    return layer.conv[chunk.read] + (history() + token) * channels();
  }

  void convolve(const DeltaNetLayer& layer, const Chunk& chunk, int token) const {
    const int size = channels(), last = history();
    float* out = layer.mixed[chunk.first_row + token];
    std::fill_n(out, size, 0.0f);
    for (int tap = 0; tap <= last; ++tap) {
      const float *x = input(layer, chunk, token + tap - last), *weights = &taps[tap * size];
      if (!x) continue;
#pragma omp simd
      for (int i = 0; i < size; ++i) out[i] += x[i] * weights[i];
    }
    combine(out, out, size, times_sigmoid);
    for (int head = 0; head < 2 * num_key_heads; ++head, out += key_size) {
      const float divisor = head < num_key_heads ? key_size : 1;
      rescale(out, key_size, 1 / std::sqrt((sum_of_squares(out, key_size) + kL2Eps) * divisor));
    }
  }

  void keep_inputs(const DeltaNetLayer& layer, const Chunk& chunk) const {
    for (int i = 0; chunk.write != kNoState && i < history(); ++i) {
      const float* from = input(layer, chunk, chunk.num_rows - history() + i);
      float* to = layer.conv[chunk.write] + i * channels();
      from ? std::copy_n(from, channels(), to) : std::fill_n(to, channels(), 0.0f);
    }
  }

  void advance_head(const DeltaNetLayer& layer, const Chunk& chunk, int head) const {
    thread_local std::vector<Gates> gates;
    gates.clear();
    const int end = chunk.first_row + chunk.num_rows, size = value_size();
    for (int row = chunk.first_row; row < end; ++row) {
      const float* b = layer.projected[row] + channels() + value_width() + head;
      const float a = b[num_heads()] + dt_bias[head];
      const float softplus = std::max(a, 0.0f) + std::log1p(std::exp(-std::abs(a)));
      const float decay = std::exp(std::max(-rates[head] * softplus, kMinLogDecay));
      gates.push_back({decay, 1 / (1 + std::exp(-*b))});
    }
    for (int column = 0; column < size; column += kStripVectors * kLanes) {
      advance_strip(layer, chunk, head, column, gates.data());
    }
    for (int row = chunk.first_row; row < end; ++row) {
      float* out = layer.mixed[row] + 2 * key_width() + head * size;
      rms_norm(out, gains, norm_eps);
      combine(layer.projected[row] + channels() + head * size, out, size,
              [](Floats z, Floats normed) { return times_sigmoid(z * normed, z); });
    }
  }

  // Each token's q @ S replaces its v. The pass that updates S also reads it for the next token.
  void advance_strip(const DeltaNetLayer& layer, const Chunk& chunk, int head, int column,
                     const Gates* gates) const {
    const int depth = key_size, size = value_size(), left = size - column;
    const int query_at = head / (num_heads() / num_key_heads) * depth,
              key_at = query_at + key_width(), value_at = 2 * key_width() + head * size + column,
              state_at = head * depth * size + column;
    const auto token = [&](int t) {
      return layer.mixed[chunk.first_row + std::min(t, chunk.num_rows - 1)];
    };
    thread_local std::vector<Floats> scratch;
    scratch.resize(depth * kStripVectors);
    const auto state = reinterpret_cast<Floats(*)[kStripVectors]>(scratch.data());

    Floats recalled[kStripVectors] = {};  // k @ S
    if (chunk.read == kNoState) {
      std::ranges::fill(scratch, Floats{});
    } else {
      const float *from = layer.recurrent[chunk.read] + state_at, *key = token(0) + key_at;
      for (int i = 0; i < depth; ++i, from += size) {
        MAGUS_UNROLL for (int v = 0; v < kStripVectors; ++v) {
          state[i][v] = load_some(from + v * kLanes, left - v * kLanes);
          recalled[v] = fma(key[i], state[i][v], recalled[v]);
        }
      }
    }

    for (int t = 0; t < chunk.num_rows; ++t) {
      const float *query = token(t) + query_at, *key = token(t) + key_at,
                  *next_key = token(t + 1) + key_at;
      for (int i = 0; i < depth; i += kLineBytes / sizeof(float)) {
        __builtin_prefetch(token(t + 1) + query_at + i),
            __builtin_prefetch(token(t + 2) + key_at + i);
      }
      float* value = token(t) + value_at;
      const auto [decay, share] = gates[t];
      Floats update[kStripVectors], out[kStripVectors] = {}, next[kStripVectors] = {};
      MAGUS_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        __builtin_prefetch(token(t + 1) + value_at + v * kLanes);
        update[v] =
            share * (load_some(value + v * kLanes, left - v * kLanes) - decay * recalled[v]);
      }
      for (int i = 0; i < depth; ++i) {
        const float q = query[i], k = key[i], next_k = next_key[i];
        MAGUS_UNROLL for (int v = 0; v < kStripVectors; ++v) {
          const Floats s = state[i][v] = decay * state[i][v] + k * update[v];
          out[v] += q * s, next[v] = fma(next_k, s, next[v]);
        }
      }
      MAGUS_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        store_some(value + v * kLanes, left - v * kLanes, out[v]), recalled[v] = next[v];
      }
    }

    for (int i = 0; chunk.write != kNoState && i < depth; ++i) {
      float* to = layer.recurrent[chunk.write] + state_at + i * size;
      MAGUS_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        store_some(to + v * kLanes, left - v * kLanes, state[i][v]);
      }
    }
  }
};

}  // namespace magus::cpu
