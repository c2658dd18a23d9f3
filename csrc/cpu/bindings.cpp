// magus_kernels._<instruction set>. Only conversions and their checks live here.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <numeric>
#include <optional>

#include "pick.h"
#include "stack.h"

namespace py = pybind11;
using namespace py::literals;

namespace magus::cpu {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using Indices = Array<std::int32_t>;
using GroupArrays =
    std::tuple<Indices, Indices, std::optional<Array<bool>>, std::optional<Indices>>;
using Pool = py::array_t<float, 0>;  // written to, so never a contiguous copy
using KvArrays = std::pair<std::vector<Pool>, Indices>;
using StateArrays = std::tuple<Indices, Pool, Pool>;

// Keeps what it points into alive.
struct BoundLinear : Linear {
  py::tuple arrays;
};

void require_shape(const py::array& array, std::vector<py::ssize_t> shape, const char* what) {
  require(std::ranges::equal(std::span(array.shape(), array.ndim()), shape), what);
}

std::span<const std::int32_t> indices(const Indices& array, int least, py::ssize_t end,
                                      const char* what) {
  const std::span values(array.data(), array.size());
  require(std::ranges::all_of(values, [&](int i) { return least <= i && i < end; }), what);
  return values;
}

Matrix matrix(const Array<float>& array) {
  return {const_cast<float*>(array.data()), array.shape(1)};
}

// Starts on a cache line, as torch's tensors do: a BLAS may round by its operands' alignment.
Array<float> aligned_array(py::ssize_t rows, py::ssize_t width) {
  Array<float> room(rows * width + kLineBytes / sizeof(float));
  const std::size_t skipped_bytes = -reinterpret_cast<std::uintptr_t>(room.data()) % kLineBytes;
  return Array<float>({rows, width}, room.data() + skipped_bytes / sizeof(float), room);
}

BoundLinear make_linear(Array<float> gains, Array<float> block_mixer, Array<std::uint8_t> codes,
                        Array<float> scales, Array<float> bias, int in_features, int norm,
                        float norm_eps, std::tuple<float, float, bool> activation) {
  const int width = ceil_div(in_features, Rounding::kGroupChannels) * Rounding::kGroupChannels;
  const int num_panels = codes.shape(0);
  const Linear linear{{in_features, width, gains.data(), block_mixer.data(), Norm(norm), norm_eps},
                      num_panels,
                      codes.data(),
                      scales.data(),
                      bias.data(),
                      std::make_from_tuple<Activation>(activation)};
  const int num_blocks = width / linear.hadamard_size();
  require_shape(gains, {width}, "gains");
  require_shape(block_mixer, {num_blocks, num_blocks}, "block_mixer");
  require_shape(codes, {num_panels, width / 4, kPanelColumns, 4}, "codes");
  require_shape(scales, {num_panels * kPanelColumns}, "scales");
  require_shape(bias, {num_panels * kPanelColumns}, "bias");
  return {linear, py::make_tuple(gains, block_mixer, codes, scales, bias)};
}

Array<float> run_linear(const BoundLinear& linear, const Array<float>& x, int num_threads) {
  const int rows = x.shape(0);
  require_shape(x, {rows, linear.in_features}, "x");
  Array<float> out = aligned_array(rows, linear.out_width());
  const Matrix from = matrix(x), to = matrix(out);
  {
    py::gil_scoped_release unlocked;
    Rounded rounded;
    rounded.resize(rows, linear.width);
    Team::run(num_threads, [&](Team& team) { linear.run(team, rows, from, rounded, to); });
  }
  return out;
}

// The products' inner loop with nothing to load or store, for a roofline. Returns its operations.
std::int64_t multiply_in_registers(int num_items, int num_threads) {
  constexpr int kSums = 3 * kRegisters / 4, kRepeats = 1 << 14;
  py::gil_scoped_release unlocked;
  Team::run(num_threads, [&](Team& team) {
    team.for_each(num_items, [](int) {
      Ints sums[kSums] = {};
      Bytes codes = Bytes(lane_numbers());
      for (int repeat = 0; repeat < kRepeats; ++repeat) {
        MAGUS_UNROLL for (Ints& sum : sums) {
          asm volatile("" : "+v"(codes));  // or the compiler would multiply once
          sum = add_dot4(sum, codes, codes);
        }
      }
      MAGUS_UNROLL for (Ints sum : sums) asm volatile("" : : "v"(sum));
    });
  });
  return std::int64_t{2} * num_items * kRepeats * kSums * sizeof(Bytes);
}

Columns slice(Columns x, const py::slice& range) {
  py::ssize_t start, stop, step, count;
  require(range.compute(x.count, &start, &stop, &step, &count) && step == 1, "columns");
  return {x.result, x.first + int(start), int(count)};
}

Columns attend(Stack& stack, Columns queries, Columns kv, int num_heads, int num_kv_heads,
               int head_size, float scale, bool is_gated, bool has_own_kv, unsigned mask,
               unsigned rope, unsigned kv_layer) {
  const Heads heads{num_heads, num_kv_heads, head_size, scale, is_gated};
  return stack.attend(queries, kv, {heads, has_own_kv, mask, rope, kv_layer});
}

std::vector<float> copied(const Array<float>& x) { return {x.data(), x.data() + x.size()}; }

Columns recur(Stack& stack, Columns projected, const Array<float>& conv, const Array<float>& rates,
              const Array<float>& dt_bias, const Array<float>& norm, float norm_eps,
              int num_key_heads, int key_size) {
  return stack.recur(projected, {num_key_heads, key_size, copied(conv), copied(rates),
                                 copied(dt_bias), copied(norm), norm_eps});
}

// Of (layers, entries, ...), each layer as a matrix with a row for each entry.
void add_layers(std::vector<Matrix>& layers, Pool& pool, py::ssize_t num_entries) {
  require(pool.ndim() > 2 && pool.shape(1) == num_entries && pool.flags() & py::array::c_style,
          "pools");
  const py::ssize_t width =
      std::reduce(pool.shape() + 2, pool.shape() + pool.ndim(), py::ssize_t(1), std::multiplies());
  for (py::ssize_t layer = 0; layer < pool.shape(0); ++layer) {
    layers.push_back({pool.mutable_data() + layer * num_entries * width, width});
  }
}

// Returns the number of slots.
py::ssize_t add_kv(StackInputs& inputs, KvArrays& arrays) {
  auto& [banks, new_slots] = arrays;
  const py::ssize_t capacity = banks.empty() ? INT32_MAX : banks[0].shape(1);
  for (Pool& bank : banks) {
    require(bank.ndim() == 4 && bank.shape(0) % 2 == 0 && bank.shape(1) == capacity, "pools");
    const auto stride = [&](int axis) { return bank.strides(axis) / bank.itemsize(); };
    require(stride(3) == 1, "pools");
    for (py::ssize_t layer = 0; layer < bank.shape(0); ++layer) {
      inputs.pool.push_back({bank.mutable_data() + layer * stride(0), int(bank.shape(2)),
                             int(bank.shape(3)), stride(1), stride(2)});
    }
  }
  require_shape(new_slots, {inputs.rows}, "new_slots");
  inputs.new_slots = indices(new_slots, -1, capacity, "new_slots").data();
  return banks.empty() ? 0 : capacity;
}

void add_states(StackInputs& inputs, StateArrays& arrays) {
  auto& [chunks, conv, recurrent] = arrays;
  const py::ssize_t num_states = conv.shape(1);
  require(conv.shape(0) == recurrent.shape(0), "states");
  add_layers(inputs.conv, conv, num_states), add_layers(inputs.recurrent, recurrent, num_states);
  require_shape(chunks, {chunks.shape(0), 4}, "chunks");
  inputs.chunks = {reinterpret_cast<const Chunk*>(chunks.data()), std::size_t(chunks.shape(0))};
  std::int64_t end = 0;
  for (const auto& [first_row, num_rows, read, write] : inputs.chunks) {
    require(first_row == end && num_rows > 0, "chunks");
    require(std::min(read, write) >= kNoState && std::max(read, write) < num_states, "states");
    end += num_rows;
  }
  require(end == inputs.rows, "chunks");
}

std::vector<Array<float>> run_stack(Stack& stack, const Array<float>& x, const Indices& wanted,
                                    const std::vector<std::vector<GroupArrays>>& groups,
                                    const std::vector<std::array<Array<float>, 2>>& ropes,
                                    int num_threads, std::optional<KvArrays> kv,
                                    std::optional<StateArrays> states) {
  StackInputs inputs{};
  const int rows = inputs.rows = x.shape(0);
  require_shape(x, {rows, stack.input.count}, "x");
  inputs.x = matrix(x);
  const auto kept = inputs.wanted = indices(wanted, 0, rows, "wanted rows");
  require(std::ranges::adjacent_find(kept, std::greater_equal()) == kept.end(), "wanted rows");
  const py::ssize_t num_slots = kv ? add_kv(inputs, *kv) : 0;
  if (states) add_states(inputs, *states);
  for (const auto& [cos, sin] : ropes) {
    const int size = cos.shape(1);
    require_shape(cos, {rows, size}, "cos"), require_shape(sin, {rows, size}, "sin");
    inputs.ropes.push_back({cos.data(), sin.data(), size});
  }
  for (const std::vector<GroupArrays>& of_mask : groups) {
    std::vector<Group>& checked = inputs.groups.emplace_back();
    for (const auto& [own, slots, mask, depths] : of_mask) {
      if (mask) require_shape(*mask, {own.size(), slots.size() + own.size()}, "mask");
      if (depths) require_shape(*depths, {slots.size() + own.size()}, "depths");
      checked.push_back({indices(own, 0, rows, "rows"), indices(slots, 0, num_slots, "slots"),
                         mask ? mask->data() : nullptr, depths ? depths->data() : nullptr});
    }
  }

  std::vector<Array<float>> arrays;
  std::vector<Matrix> outputs;
  for (const int width : stack.output_widths) {
    outputs.push_back(matrix(arrays.emplace_back(aligned_array(kept.size(), width))));
  }
  {
    py::gil_scoped_release unlocked;
    stack.run(inputs, outputs, num_threads);
  }
  return arrays;
}

std::pair<Indices, Array<float>> pick_tokens(const Array<float>& logits, const Indices& rows,
                                             const Indices& given, const Array<float>& temperatures,
                                             const Array<std::int64_t>& seeds,
                                             const Indices& mask_rows, const Indices& masks) {
  const py::ssize_t count = rows.size(), vocab_size = logits.shape(1);
  for (const py::array& column :
       {py::array(given), py::array(temperatures), py::array(seeds), py::array(mask_rows)}) {
    require_shape(column, {count}, "picks");
  }
  const auto row_of = indices(rows, 0, logits.shape(0), "rows");
  const auto given_of = indices(given, kNoToken, vocab_size, "tokens");
  const auto mask_of = indices(mask_rows, -1, masks.shape(0), "mask_rows");
  Indices tokens(count);
  Array<float> scores(count);
  float log_total = 0;
  for (int i = 0; i < count; ++i) {
    require(mask_of[i] < 0 || 32 * masks.shape(1) >= vocab_size, "masks");
    const std::span row(logits.data(row_of[i]), vocab_size);
    if (i == 0 || row_of[i] != row_of[i - 1]) log_total = log_sum_exp(row);
    const std::int32_t* mask = mask_of[i] < 0 ? nullptr : masks.data(mask_of[i]);
    const int token = tokens.mutable_at(i) =
        given_of[i] == kNoToken ? pick(row, temperatures.at(i), seeds.at(i), mask) : given_of[i];
    scores.mutable_at(i) = token == kNoToken ? NAN : row[token] - log_total;
  }
  return {tokens, scores};
}

}  // namespace
}  // namespace magus::cpu

PYBIND11_MODULE(MAGUS_MODULE, m) {
  using namespace magus::cpu;
  m.attr("has_wide_sums") = kHasWideSums;
  m.def("pick_tokens", &pick_tokens);
  m.def("multiply_in_registers", &multiply_in_registers, "num_items"_a, "num_threads"_a);
  py::class_<BoundLinear>(m, "Linear", py::module_local())
      .def(py::init(&make_linear), "gains"_a, "block_mixer"_a, "codes"_a, "scales"_a, "bias"_a,
           "in_features"_a, "norm"_a, "norm_eps"_a, "activation"_a)
      .def("__call__", &run_linear, "x"_a, "num_threads"_a);
  py::class_<Columns>(m, "Columns", py::module_local()).def("__getitem__", &slice);
  py::class_<Stack>(m, "Stack", py::module_local())
      .def(py::init<int>(), "input_size"_a)
      .def_readonly("input", &Stack::input)
      .def(
          "product",
          [](Stack& stack, const BoundLinear& linear, Columns x) {
            return stack.product(linear, x);
          },
          "linear"_a, "x"_a, py::keep_alive<1, 2>())
      .def(
          "add_product",
          [](Stack& stack, const BoundLinear& linear, Columns x, Columns to) {
            stack.add_product(linear, x, to);
          },
          "linear"_a, "x"_a, "to"_a, py::keep_alive<1, 2>())
      .def("normalise", &Stack::normalise, "x"_a, "gains"_a, "eps"_a, "stride"_a)
      .def("add", &Stack::add, "x"_a, "other"_a)
      .def("multiply", &Stack::multiply, "x"_a, "other"_a)
      .def("scale", &Stack::scale, "x"_a, "factor"_a)
      .def("attend", &attend, "queries"_a, "kv"_a, "num_heads"_a, "num_kv_heads"_a, "head_size"_a,
           "scale"_a, "is_gated"_a = false, "has_own_kv"_a = true, "mask"_a = 0, "rope"_a = 0,
           "kv_layer"_a = 0)
      .def("recur", &recur, "projected"_a, "conv"_a, "rates"_a, "dt_bias"_a, "norm"_a, "norm_eps"_a,
           "num_key_heads"_a, "key_size"_a)
      .def("drop_unwanted", &Stack::drop_unwanted)
      .def("output", &Stack::output, "x"_a)
      .def("__call__", &run_stack, "x"_a, "wanted"_a, "groups"_a, "ropes"_a, "num_threads"_a,
           "kv"_a = py::none(), "states"_a = py::none());
}
