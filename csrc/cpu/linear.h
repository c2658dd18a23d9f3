// An 8-bit product, fused with the norm before it and the activation or residual after it.
// magus_kernels/native.py packs its weights, explains the rotation, and has its twin.
#pragma once

#include <bit>
#include <cmath>
#include <vector>

#include "elementwise.h"
#include "simd.h"
#include "team.h"

namespace magus::cpu {

constexpr int kPanelColumns = 32;  // outputs whose weights lie together
constexpr int kPanelVectors = kPanelColumns / kLanes;
constexpr int kTileRows = kRegisters == 32 ? 12 : 6;  // as many as leave the sums in registers
constexpr int kRunChannels = 32;                      // whose products are summed in 16 bits
constexpr float kMaxInputLength = 158;                // see "Sums of 16 bits" in native.py

struct Matrix {
  float* data;
  std::ptrdiff_t stride;

  float* operator[](int row) const { return data + row * stride; }
};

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

// x * sigmoid(slope * x + cubic * x^3), which is SiLU and each form of GELU.
struct Activation {
  float slope = 0, cubic = 0;
  bool is_gated = false;  // the first half of each panel gates the second

  Floats operator()(Floats x) const { return times_sigmoid(x, x * (slope + cubic * x * x)); }
};

struct Linear {
  int in_features, width, num_panels;  // `width` is the inputs, padded to whole cache lines
  const float* gains;                  // (width)
  const float* block_mixer;            // (blocks, blocks), with the scale of both transforms
  const std::uint8_t* codes;           // (panels, width / 4, kPanelColumns, 4)
  const float *scales, *bias;          // (panels * kPanelColumns)
  Norm norm;
  float norm_eps;
  Activation activation;

  int hadamard_size() const { return 1 << std::countr_zero(unsigned(width)); }
  int out_width() const { return num_panels * kPanelColumns / (activation.is_gated ? 2 : 1); }

  // `out` gets the product, or with `adds` gains it. It must have room for `out_width()` columns.
  void run(Team& team, int rows, Matrix in, Rounded& rounded, Matrix out, bool adds = false) const {
    team.for_each(rows, [&](int row) { round_row(in[row], rounded, row); });

    // A core reads memory fastest in several streams, so a few rows take panels from far apart.
    const int streams = std::min(kMaxStreams, kOnePassRows / std::max(rows, 1));
    if (rows > 0 && streams > 1 && num_panels >= 4 * streams * team.size()) {
      const int apart = ceil_div(num_panels, streams);
      return team.for_each(apart, [&](int panel) {
        const std::uint8_t* ahead = panel_at(panel) + kStreamPrefetchBytes;
        const Tile tile{rounded, 0, rows, panel, ahead, kLineBytes, out, adds, apart};
        const int count = ceil_div(num_panels - panel, apart);
        if (count == 3) return multiply<kOnePassRows / 3, 3>(tile);
        count == 2 ? multiply<kOnePassRows / 2, 2>(tile) : multiply<kTileRows>(tile);
      });
    }

    // A block of rows stays in the L2 cache while all the weights stream past it.
    const int num_tiles = ceil_div(rows, kTileRows);
    const int num_blocks = ceil_div(rows, kBlockRows);
    team.for_each(num_blocks * num_panels, [&](int item) {
      const int block = item / num_panels, panel = item % num_panels;
      const int first = block * num_tiles / num_blocks, last = (block + 1) * num_tiles / num_blocks;
      // Between them, the tiles fetch the next panel. A lone one need not look so far ahead.
      const int panel_bytes = width * kPanelColumns, count = last - first;
      const std::uint8_t* ahead =
          panel_at(panel) + (rows <= kOnePassRows ? kPrefetchBytes : panel_bytes);
      for (int tile = first; tile < last; ++tile, ahead += panel_bytes / count) {
        const int row = tile * kTileRows;
        multiply<kTileRows>(
            {rounded, row, rows - row, panel, ahead, kLineBytes / count, out, adds});
      }
    });
  }

 private:
  static constexpr int kBlockRows = 144;
  static constexpr int kOnePassRows = std::min(kTileRows, (kRegisters - 4) / kPanelVectors);
  static constexpr int kPrefetchBytes = 4096;
  static constexpr int kMaxStreams = 3, kStreamPrefetchBytes = 1024;

  struct Tile {
    Rounded& in;
    int first_row, rows_left, panel;
    const std::uint8_t* ahead;
    int prefetch_step;
    Matrix out;
    bool adds;
    int panels_apart = 0;  // between its streams
  };

  const std::uint8_t* panel_at(int panel) const {
    return codes + std::ptrdiff_t(panel) * width * kPanelColumns;
  }

  void round_row(const float* in, Rounded& rounded, int row) const {
    const int count = width / kLanes;
    thread_local std::vector<Floats> scratch;
    scratch.resize(std::max<std::size_t>(scratch.size(), 2 * count));
    Floats *x = scratch.data(), *mixed = x + count;
    std::fill(x + in_features / kLanes, x + count, Floats{});
    std::memcpy(x, in, in_features * sizeof(float));

    const float inverse_deviation = center(x);
    for (int i = 0; i < count; ++i) x[i] *= load<Floats>(gains + i * kLanes);
    rotate(x, mixed);

    const float scale = step_of(mixed);
    rounded.scales[row] = scale * inverse_deviation;

    using Codes = std::int8_t __attribute__((vector_size(kLanes)));
    Rounded::Run* runs = rounded.runs_of(row);
    const int own = row % kTileRows;
    for (int run = 0, total = 0; run < width / kRunChannels; ++run) {
      Ints sums{};
      for (int i = 0; i < kRunChannels; i += kLanes, ++mixed) {
        // NaN gets a code in range, so that no sum overflows. It lives on in the scale.
        const Ints codes = nearest(max(*mixed * (1 / scale), splat(-127)));
        store(runs[run].codes[own] + i, __builtin_convertvector(codes, Codes));
        sums += codes;
      }
      const Ints starts = nearest(-128 * sum_by_half(as_floats(sums)));
      if constexpr (kHasWideSums) {
        runs->starts[own] = total += starts[0] + starts[2];
      } else {
        runs[run].starts[own] = (starts[0] & 0xFFFF) | starts[2] << 16;
      }
    }
  }

  // Lanes 0 and 2 get the sums over the channels that go into each half of a 32-bit sum.
  static Floats sum_by_half(Floats x) {
    x += swap_lanes(x, 1);
    for (int distance = 4; distance < kLanes; distance *= 2) x += swap_lanes(x, distance);
    return x;
  }

  // The finest with which no sum of 16 bits can overflow.
  float step_of(const Floats* x) const {
    Floats peaks{}, longest{};
    for (int run = 0; run < width / kRunChannels; ++run) {
      Floats squares{};
      for (int i = 0; i < kRunChannels; i += kLanes, ++x) {
        const Floats pairs = *x + swap_lanes(*x, 1);
        peaks = max(peaks, max(max(*x, -*x), max(pairs, -pairs)));
        squares += *x * *x;
      }
      longest = max(longest, sum_by_half(squares));
    }
    const float for_runs = std::sqrt(max_of_lanes(longest)) / kMaxInputLength;
    return std::max(max_of_lanes(peaks) / 127, for_runs) + 1e-30f;
  }

  // Returns what is left of the norm: a factor.
  float center(Floats* x) const {
    if (norm == Norm::kNone) return 1;
    const int count = width / kLanes;
    Floats sums{}, squares{};
    if (norm == Norm::kLayer) {
      for (int i = 0; i < count; ++i) sums += x[i];
    }
    const float mean = sum_of_lanes(sums) / in_features;
    for (int i = 0; i < count; ++i) {
      x[i] = lane_numbers() + i * kLanes < in_features ? x[i] - mean : Floats{};
      squares += x[i] * x[i];
    }
    return 1 / std::sqrt(sum_of_lanes(squares) / in_features + norm_eps);
  }

  // A fast Hadamard transform of each block, then a small dense one across the blocks.
  void rotate(Floats* x, Floats* out) const {
    const int count = width / kLanes, block = hadamard_size() / kLanes, num_blocks = count / block;
    for (int i = 0; i < count; ++i) {
      Floats value = x[i];
      MAGUS_UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
        const Floats signs = lane_numbers() & distance ? splat(-1) : splat(1);
        value = value * signs + swap_lanes(value, distance);
      }
      x[i] = value;
    }
    for (int distance = 1; distance < block; distance *= 2) {
      for (int start = 0; start < count; start += 2 * distance) {
        for (int i = start; i < start + distance; ++i) {
          const Floats a = x[i], b = x[i + distance];
          x[i] = a + b, x[i + distance] = a - b;
        }
      }
    }
    constexpr int kTogether = kLineBytes / kLanes;  // the smallest block
    for (int to = 0; to < num_blocks; ++to) {
      for (int i = 0; i < block; i += kTogether) {
        Floats sums[kTogether] = {};
        for (int from = 0; from < num_blocks; ++from) {
          const float weight = block_mixer[to * num_blocks + from];
          MAGUS_UNROLL for (int j = 0; j < kTogether; ++j) sums[j] +=
              weight * x[from * block + i + j];
        }
        MAGUS_UNROLL for (int j = 0; j < kTogether; ++j) out[to * block + i + j] = sums[j];
      }
    }
  }

  template <int Rows, int Streams = 1>
  [[gnu::noinline]] void multiply(const Tile& tile) const {
    if constexpr (Rows > 1) {
      if (tile.rows_left < Rows) return multiply<Rows - 1, Streams>(tile);
    }
    // More rows leave registers for only a part of the panel at a time.
    constexpr int kVectors = Rows <= kOnePassRows ? kPanelVectors : 2;
    constexpr int kLines = kVectors * sizeof(Bytes) / kLineBytes, kSums = Streams * Rows * kVectors;
    const std::uint8_t* ahead = tile.ahead;
    const std::ptrdiff_t prefetch_step = tile.prefetch_step;
    const std::ptrdiff_t bytes_apart = Streams > 1 ? panel_at(tile.panels_apart) - codes : 0;
    const auto row_of = [](int sum) { return sum / kVectors % Rows; };
    const Rounded::Run *first = tile.in.runs_of(tile.first_row),
                       *end = first + width / kRunChannels;

    for (int stream = 0; stream < Streams; ++stream) {  // for `finish`
      const int column = (tile.panel + stream * tile.panels_apart) * kPanelColumns;
      for (int i = column; i < column + kPanelColumns; i += kLineBytes / sizeof(float)) {
        __builtin_prefetch(scales + i), __builtin_prefetch(bias + i);
      }
    }

    Ints totals[Streams * Rows][kPanelVectors] = {};
    for (int part = 0; part < kPanelVectors; part += kVectors) {
      const std::uint8_t* weights = panel_at(tile.panel) + part * sizeof(Bytes);
      for (const Rounded::Run* run = first; run < end;) {
        Ints sums[kSums];
        MAGUS_UNROLL for (int i = 0; i < kSums; ++i) {
          sums[i] = Ints(splat_word(run->starts + row_of(i)));
        }
        do {
          _Pragma("GCC unroll 2") for (int channel = 0; channel < kRunChannels; channel += 4) {
            MAGUS_UNROLL for (int i = 0; i < kLines; ++i, ahead += prefetch_step) {
              MAGUS_UNROLL for (int stream = 0; stream < Streams; ++stream) {
                __builtin_prefetch(ahead + stream * bytes_apart, 0, 2);
              }
            }
            MAGUS_UNROLL for (int i = 0; i < kSums; ++i) {
              const std::uint8_t* stream = weights + i / (Rows * kVectors) * bytes_apart;
              const Bytes column = load<Bytes>(stream + i % kVectors * sizeof(Bytes));
              sums[i] = add_dot4(sums[i], column, splat_word(run->codes[row_of(i)] + channel));
            }
            weights += 4 * kPanelColumns;
          }
        } while (++run < end && kHasWideSums);
        MAGUS_UNROLL for (int i = 0; i < kSums; ++i) {
          totals[i / kVectors][part + i % kVectors] += widen(sums[i]);
        }
        asm("" : "+m"(totals));  // the registers are for the sums
      }
    }
    for (int stream = 0; stream < Streams; ++stream) {
      finish(tile, tile.panel + stream * tile.panels_apart, Rows, totals + stream * Rows);
    }
  }

  [[gnu::noinline]] void finish(const Tile& tile, int panel, int rows,
                                Ints (*products)[kPanelVectors]) const {
    const Activation activate = activation;
    for (int r = 0; r < rows; ++r) {
      const int row = tile.first_row + r, column = panel * kPanelColumns;
      const float row_scale = tile.in.scales[row];
      Floats y[kPanelVectors];
      MAGUS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const int at = column + v * kLanes;
        y[v] = as_floats(products[r][v]) * row_scale * load<Floats>(scales + at) +
               load<Floats>(bias + at);
      }
      float* out = tile.out[row];
      if (activate.is_gated) {
        for (int v = 0; v < kPanelVectors / 2; ++v) {
          store(out + column / 2 + v * kLanes, activate(y[v]) * y[v + kPanelVectors / 2]);
        }
        continue;
      }
      MAGUS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        float* to = out + column + v * kLanes;
        store(to, tile.adds ? y[v] + load<Floats>(to) : activate.slope ? activate(y[v]) : y[v]);
      }
    }
  }
};

}  // namespace magus::cpu
