// All the blocks of a transformer in one call: a decoder over its caches, or a tower's encoder.
//
// A stack is a list of operations, which Python appends once, as if it ran the model. Each takes
// columns of earlier results, and checks that they are wide enough. Results share scratch memory
// wherever their lives do not overlap.
#pragma once

#include <functional>
#include <mutex>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "attention.h"
#include "delta_net.h"
#include "dense_attention.h"
#include "elementwise.h"
#include "linear.h"
#include "team.h"

namespace magus::cpu {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("the native kernels got unfit ") + what);
}

// Of one of a stack's results, which have a row for each token.
struct Columns {
  int result, first, count;
};

// What one call works on. An encoder has no pools.
struct StackInputs {
  int rows;
  Matrix x;
  std::span<const std::int32_t> wanted;    // the rows of the outputs, ascending
  std::vector<std::vector<Group>> groups;  // for each kind of mask
  std::vector<Rope> ropes;
  std::vector<KvPool> pool;       // keys, then values, for each KV layer
  const std::int32_t* new_slots;  // (rows), negative to keep nothing
  std::span<const Chunk> chunks;
  std::vector<Matrix> conv, recurrent;  // for each recurrent layer
};

// The last three are places in the lists of `StackInputs`.
struct Attention {
  Heads heads;
  bool has_own_kv;  // else an earlier layer has turned and stored it
  unsigned mask, rope, kv_layer;
};

// The groups of one kind of mask, shared out between the two kernels.
struct AttentionWork {
  std::vector<QueryTile> tiles;
  std::vector<std::span<const std::int32_t>> dense_groups;

  AttentionWork(std::span<const Group> groups, int sharing, bool is_tower) {
    for (const Group& group : groups) {
      const bool is_dense = is_tower && DenseHead::suits(group);
      if (is_dense) dense_groups.push_back(group.rows);
      const int num_queries = is_dense ? 0 : group.rows.size() * sharing;
      for (int first = 0; first < num_queries; first += QueryTile::kMaxQueries) {
        tiles.emplace_back(group, sharing, first);
      }
    }
  }

  // `dense_heads` is room for the KV heads of one group.
  void run(Team& team, const AttentionLayer& layer, std::span<DenseHead> dense_heads) const {
    const Heads heads = layer.heads;
    team.for_each(heads.num_kv * tiles.size(),
                  [&](int item) { tiles[item % tiles.size()].attend(layer, item / tiles.size()); });
    for (const auto rows : dense_groups) {
      team.for_each(heads.num_kv, [&](int head) { dense_heads[head].pack(layer, rows, head); });
      const int num_tiles = ceil_div(rows.size(), DenseHead::kTileQueries);
      team.for_each(heads.num_queries * num_tiles, [&](int item) {
        const int head = item / num_tiles;
        dense_heads[head / heads.sharing()].attend(layer, head, item % num_tiles);
      });
    }
  }
};

class Stack {
 public:
  const Columns input;
  std::vector<int> output_widths;

  explicit Stack(int input_size) : input{0, 0, input_size} { make(input_size); }

  // A `Linear` must outlive the stack.
  Columns product(const Linear& linear, Columns x) {
    const Columns out = make(linear.out_width());
    append_product(linear, x, out, /*adds=*/false);
    return out;
  }

  // Its padded outputs add zeros to the columns that follow.
  void add_product(const Linear& linear, Columns x, Columns to) {
    require(to.first == 0 && ceil_div(to.count, kPanelColumns) == linear.num_panels, "products");
    append_product(linear, x, to, /*adds=*/true);
  }

  // In place, of a head at every `stride` columns.
  void normalise(Columns x, std::vector<float> gains, float eps, int stride) {
    require(!gains.empty() && std::ssize(gains) <= stride && x.count % stride == 0, "norms");
    append_by_row(x, x, [=](float* row, const float*) {
      for (int at = 0; at < x.count; at += stride) rms_norm(row + at, gains, eps);
    });
  }

  void add(Columns x, Columns other) {
    append_by_row(x, other, [=](float* a, float* b) { combine(a, b, x.count, std::plus()); });
  }

  void multiply(Columns x, Columns other) {
    append_by_row(x, other, [=](float* a, float* b) { combine(a, b, x.count, std::multiplies()); });
  }

  void scale(Columns x, float factor) {
    append_by_row(x, x, [=](float* row, const float*) { rescale(row, x.count, factor); });
  }

  // RoPE, the KV cache, attention and its output gate.
  Columns attend(Columns queries, Columns kv, Attention attention) {
    const Heads heads = attention.heads;
    require(heads.size > 0 && heads.num_kv > 0 && heads.num_queries % heads.num_kv == 0, "heads");
    use(queries, heads.num_queries * heads.query_stride()), use(kv, 2 * heads.kv_width());
    const Columns out = make(heads.num_queries * heads.size);
    const std::pair tiling(attention.mask, heads.sharing());
    const std::size_t kind = std::ranges::find(tilings_, tiling) - tilings_.begin();
    if (kind == tilings_.size()) tilings_.push_back(tiling);
    attentions_.push_back(attention);
    dense_heads_.resize(std::max<std::size_t>(dense_heads_.size(), heads.num_kv));

    operations_.push_back([=](Pass& pass) {
      const StackInputs& in = pass.inputs;
      AttentionLayer layer{heads, pass[queries], pass[kv], {}, {}, pass[out]};
      if (!in.pool.empty()) {
        layer.pool_keys = in.pool[2 * attention.kv_layer];
        layer.pool_values = in.pool[2 * attention.kv_layer + 1];
      }
      pass.team.for_each(in.ropes.empty() && in.pool.empty() ? 0 : pass.rows, [&](int row) {
        if (!in.ropes.empty()) layer.turn(row, in.ropes[attention.rope], attention.has_own_kv);
        if (!in.pool.empty() && attention.has_own_kv) layer.keep(row, in.new_slots[row]);
      });
      pass.attention[kind].run(pass.team, layer, pass.dense_heads);
      if (heads.is_gated) pass.team.for_each(pass.rows, [&](int row) { layer.gate(row); });
    });
    return out;
  }

  Columns recur(Columns projected, DeltaNet net) {
    require(net.num_key_heads > 0 && net.key_size > 0 && net.num_heads() % net.num_key_heads == 0 &&
                net.dt_bias.size() == net.rates.size() && !net.taps.empty() &&
                net.taps.size() % net.channels() == 0,
            "DeltaNet weights");
    use(projected, net.channels() + net.value_width() + 2 * net.num_heads());
    const Columns mixed = make(net.channels());
    const int index = state_sizes_.size();
    state_sizes_.emplace_back(net.history() * net.channels(), net.key_size * net.value_width());
    operations_.push_back([=](Pass& pass) {
      const StackInputs& in = pass.inputs;
      const DeltaNetLayer layer{pass[projected], pass[mixed], in.conv[index], in.recurrent[index]};
      net.run(pass.team, pass.rows, in.chunks, layer);
    });
    return {projected.result, projected.first + net.channels(), net.value_width()};
  }

  // Once no token needs another any more, the rest runs on the wanted rows alone.
  void drop_unwanted() {
    operations_.push_back([this, now = operations_.size()](Pass& pass) {
      if (pass.rows == std::ssize(pass.inputs.wanted)) return;
      pass.rows = pass.inputs.wanted.size();
      pass.team.for_each(results_.size(), [&](int index) {
        if (results_[index].made > now || results_[index].last_used < now) return;
        const Matrix matrix = pass.results[index];
        for (int to = 0; const int from : pass.inputs.wanted) {
          std::memmove(matrix[to++], matrix[from], results_[index].width * sizeof(float));
        }
      });
    });
  }

  void output(Columns x) {
    use(x, x.count);
    operations_.push_back([=, index = output_widths.size()](Pass& pass) {
      const auto wanted = pass.inputs.wanted;
      pass.team.for_each(wanted.size(), [&](int i) {
        const int row = pass.rows == std::ssize(wanted) ? i : wanted[i];
        std::copy_n(pass[x][row], x.count, pass.outputs[index][i]);
      });
    });
    output_widths.push_back(x.count);
  }

  void run(const StackInputs& inputs, std::span<const Matrix> outputs, int num_threads) {
    check(inputs);
    std::vector<AttentionWork> attention;
    for (const auto& [mask, sharing] : tilings_) {
      attention.emplace_back(inputs.groups[mask], sharing, inputs.pool.empty());
    }

    const std::lock_guard lock(mutex_);
    const std::vector<Matrix> results = place_results(inputs.rows);
    rounded_.resize(inputs.rows, widest_product_);
    Team::run(num_threads, [&](Team& team) {
      Pass pass{team, inputs, attention, results, outputs, rounded_, dense_heads_, inputs.rows};
      team.for_each(pass.rows,
                    [&](int row) { std::copy_n(inputs.x[row], input.count, results[0][row]); });
      for (const auto& operation : operations_) operation(pass);
    });
  }

 private:
  struct Result {
    int width;
    std::size_t made, last_used;  // by which operations
  };

  // One thread's way through the operations.
  struct Pass {
    Team& team;
    const StackInputs& inputs;
    std::span<const AttentionWork> attention;
    std::span<const Matrix> results, outputs;
    Rounded& rounded;
    std::span<DenseHead> dense_heads;
    int rows;

    Matrix operator[](Columns x) const {
      return {results[x.result].data + x.first, results[x.result].stride};
    }
  };

  // Both are for the operation that is appended next.
  Columns make(int width) {
    results_.push_back({width, operations_.size(), operations_.size()});
    return {int(results_.size()) - 1, 0, width};
  }

  void use(Columns x, int count) {
    require(x.result < std::ssize(results_) && count <= x.count &&
                x.first + x.count <= results_[x.result].width,
            "columns");
    results_[x.result].last_used = operations_.size();
  }

  void append_product(const Linear& linear, Columns x, Columns out, bool adds) {
    use(x, linear.in_features), use(out, out.count);
    widest_product_ = std::max(widest_product_, linear.width);
    operations_.push_back([=](Pass& pass) {
      linear.run(pass.team, pass.rows, pass[x], pass.rounded, pass[out], adds);
    });
  }

  template <class Change>
  void append_by_row(Columns x, Columns other, Change change) {
    use(x, x.count), use(other, x.count);
    operations_.push_back([=](Pass& pass) {
      pass.team.for_each(pass.rows, [&](int row) { change(pass[x][row], pass[other][row]); });
    });
  }

  void check(const StackInputs& in) const {
    for (const auto& [heads, has_own_kv, mask, rope, kv_layer] : attentions_) {
      require(mask < in.groups.size(), "groups");
      require(in.ropes.empty() || (rope < in.ropes.size() && 2 * in.ropes[rope].size <= heads.size),
              "ropes");
      require(in.pool.empty() || (kv_layer < in.pool.size() / 2 &&
                                  in.pool[2 * kv_layer].num_heads == heads.num_kv &&
                                  in.pool[2 * kv_layer].head_size == heads.size),
              "pool");
    }
    require(in.conv.size() == state_sizes_.size(), "states");
    for (int i = 0; const auto& [conv, recurrent] : state_sizes_) {
      require(in.conv[i].stride == conv && in.recurrent[i].stride == recurrent, "states");
      ++i;
    }
  }

  // Each gets the first buffer whose last holder is no longer needed.
  std::vector<Matrix> place_results(int rows) {
    std::vector<Matrix> matrices;
    std::vector<std::size_t> homes, busy_until;
    for (const Result& result : results_) {
      std::size_t home = 0;
      while (home < busy_until.size() && busy_until[home] >= result.made) ++home;
      busy_until.resize(std::max(busy_until.size(), home + 1));
      buffers_.resize(std::max(buffers_.size(), home + 1));
      busy_until[home] = result.last_used, homes.push_back(home);
      // Whole panels, then an odd number of cache lines, or a column would crowd into few sets.
      const std::ptrdiff_t stride =
          ceil_div(result.width, kPanelColumns) * kPanelColumns + kLineBytes / sizeof(float);
      buffers_[home].resize(std::max<std::size_t>(buffers_[home].size(), rows * stride / kLanes));
      matrices.push_back({nullptr, stride});
    }
    for (int i = 0; Matrix& matrix : matrices) {
      matrix.data = reinterpret_cast<float*>(buffers_[homes[i++]].data());
    }
    return matrices;
  }

  std::vector<std::function<void(Pass&)>> operations_;
  std::vector<Result> results_;
  std::vector<Attention> attentions_;
  std::vector<std::pair<unsigned, int>> tilings_;  // a mask, and the queries of each KV head
  std::vector<std::pair<int, int>> state_sizes_;   // in floats: the convolution's, the recurrence's
  int widest_product_ = 0;

  std::mutex mutex_;  // of the scratch, which is kept because fresh pages cost as much as their use
  std::vector<std::vector<Floats>> buffers_;
  Rounded rounded_;
  std::vector<DenseHead> dense_heads_;
};

}  // namespace magus::cpu
