// An 8-bit product, fused with the norm before it and the activation or residual after it.
// magus_kernels/native.py packs its weights, and has its twin.
#pragma once

#include "elementwise.h"
#include "rounding.h"
#include "simd.h"
#include "team.h"

namespace magus::cpu {

constexpr int kPanelColumns = 32;  // outputs whose weights lie together
constexpr int kPanelVectors = kPanelColumns / kLanes;

struct Matrix {
  float* data;
  std::ptrdiff_t stride;

  float* operator[](int row) const { return data + row * stride; }
};

// x * sigmoid(slope * x + cubic * x^3), which is SiLU and each form of GELU.
struct Activation {
  float slope = 0, cubic = 0;
  bool is_gated = false;  // the first half of each panel gates the second

  Floats operator()(Floats x) const { return times_sigmoid(x, x * (slope + cubic * x * x)); }
};

struct Linear : Rounding {
  int num_panels;
  const std::uint8_t* codes;   // (panels, width / 4, kPanelColumns, 4)
  const float *scales, *bias;  // (panels * kPanelColumns)
  Activation activation;

  int out_width() const { return num_panels * kPanelColumns / (activation.is_gated ? 2 : 1); }

  // `out` gets the product, or with `adds` gains it. It must have room for `out_width()` columns.
  void run(Team& team, int rows, Matrix in, Rounded& rounded, Matrix out, bool adds = false) const {
    team.for_each(rows, [&](int row) { round_row(in[row], in[row + 1], rounded, row); });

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

  using Panel = std::array<Floats, kPanelVectors>;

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
        const float* out = tile.out[tile.first_row] + (activation.is_gated ? i / 2 : i);
        MAGUS_UNROLL for (int r = 0; r < Rows; ++r) __builtin_prefetch(out + r * tile.out.stride);
      }
    }

    Ints totals[Streams * Rows][kPanelVectors];
    if constexpr (!kHasWideSums) std::memset(totals, 0, sizeof totals);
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
          Ints& total = totals[i / kVectors][part + i % kVectors];
          total = kHasWideSums ? sums[i] : total + widen(sums[i]);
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
    // In locals, since a store might change any member for all that the compiler knows.
    const Activation activate = activation;
    const int column = panel * kPanelColumns;
    const float* row_scales = &tile.in.scales[tile.first_row];
    const Matrix out{tile.out[tile.first_row] + (activate.is_gated ? column / 2 : column),
                     tile.out.stride};
    const auto own_scales = load<Panel>(scales + column), own_bias = load<Panel>(bias + column);
    const auto product = [&](int r, int v) {
      return fma(as_floats(products[r][v]) * row_scales[r], own_scales[v], own_bias[v]);
    };
    const auto write = [&](int vectors, auto value) {
      for (int r = 0; r < rows; ++r) {
        MAGUS_UNROLL for (int v = 0; v < vectors; ++v) store(out[r] + v * kLanes, value(r, v));
      }
    };
    constexpr int kHalf = kPanelVectors / 2;
    if (activate.is_gated) {
      write(kHalf, [&](int r, int v) { return activate(product(r, v)) * product(r, v + kHalf); });
    } else if (tile.adds) {
      write(kPanelVectors,
            [&](int r, int v) { return product(r, v) + load<Floats>(out[r] + v * kLanes); });
    } else if (activate.slope) {
      write(kPanelVectors, [&](int r, int v) { return activate(product(r, v)); });
    } else {
      write(kPanelVectors, product);
    }
  }
};

}  // namespace magus::cpu
