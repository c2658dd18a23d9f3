// magus_kernels._<instruction set>. Only conversions and their checks live here.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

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
using GroupArrays = std::tuple<Indices, Indices, std::optional<Array<bool>>>;
using DecodingArrays = std::tuple<Array<float>, Array<float>, py::array_t<float, 0>, Indices>;

// Types of each module's own, which keep what they point into alive.
struct BoundLinear : Linear {
  py::tuple arrays;
};
struct BoundStack : Stack {
  using Stack::Stack;
  py::object layers;
};

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("the native kernels got unfit ") + what);
}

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

BoundLinear make_linear(Array<float> gains, Array<float> block_mixer, Array<std::uint8_t> codes,
                        Array<float> scales, Array<float> bias, int in_features, int norm,
                        float norm_eps, std::tuple<float, float, bool> activation) {
  const int width = ceil_div(in_features, kLineBytes) * kLineBytes, num_panels = codes.shape(0);
  const Linear linear{in_features,
                      width,
                      num_panels,
                      gains.data(),
                      block_mixer.data(),
                      codes.data(),
                      scales.data(),
                      bias.data(),
                      Norm(norm),
                      norm_eps,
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
  Array<float> out({rows, linear.out_width()});
  const Matrix from = matrix(x), to = matrix(out);
  {
    py::gil_scoped_release unlocked;
    Rounded rounded;
    rounded.resize(rows, linear.width);
    Team::run(num_threads, [&](Team& team) { linear.run(team, rows, from, rounded, to); });
  }
  return out;
}

std::unique_ptr<BoundStack> make_stack(py::list layers, int num_heads, int num_kv_heads,
                                       int head_size) {
  const Heads heads{num_heads, num_kv_heads, head_size};
  require(!layers.empty() && num_kv_heads > 0 && num_heads % num_kv_heads == 0, "heads");
  std::vector<Block> blocks;
  for (const py::handle layer : layers) {
    const auto [qkv, out, up, down] = layer.cast<std::array<const BoundLinear*, 4>>();
    const Block &block = blocks.emplace_back(Block{*qkv, *out, *up, *down}), &first = blocks[0];
    for (const auto part : {&Block::qkv, &Block::attention_out, &Block::up, &Block::down}) {
      require((block.*part).in_features == (first.*part).in_features &&
                  (block.*part).out_width() == (first.*part).out_width(),
              "layers");
    }
    require(qkv->out_width() >= (num_heads + 2 * num_kv_heads) * head_size &&
                out->in_features == num_heads * head_size && up->in_features == qkv->in_features &&
                up->out_width() >= down->in_features && down->out_width() >= qkv->in_features &&
                out->out_width() == down->out_width(),
            "layers");
  }
  auto stack = std::make_unique<BoundStack>(std::move(blocks), heads);
  stack->layers = layers;
  return stack;
}

Array<float> run_stack(BoundStack& stack, const Array<float>& x,
                       const std::vector<GroupArrays>& arrays, const Indices& wanted,
                       std::optional<DecodingArrays> step, int num_threads) {
  const int rows = x.shape(0);
  require_shape(x, {rows, stack.hidden_size()}, "x");
  Decoding decoding{};
  if (step) {
    auto& [cos, sin, pool, new_slots] = *step;
    const py::ssize_t capacity = pool.shape(1), half = stack.heads.size / 2;
    require_shape(cos, {rows, half}, "cos"), require_shape(sin, {rows, half}, "sin");
    require_shape(pool, {2 * std::ssize(stack.blocks), capacity, stack.heads.num_kv, 2 * half},
                  "pool");
    require(pool.flags() & py::array::c_style, "pool");
    require_shape(new_slots, {rows}, "new_slots");
    decoding = {cos.data(), sin.data(), pool.mutable_data(), capacity,
                indices(new_slots, -1, capacity, "new_slots").data()};
  }
  std::vector<Group> groups;
  for (const auto& [own, slots, mask] : arrays) {
    if (mask) require_shape(*mask, {own.size(), slots.size() + own.size()}, "mask");
    groups.push_back({indices(own, 0, rows, "rows"), indices(slots, 0, decoding.capacity, "slots"),
                      mask ? mask->data() : nullptr});
  }
  const auto kept = indices(wanted, 0, rows, "wanted rows");
  require(std::ranges::adjacent_find(kept, std::greater_equal()) == kept.end(), "wanted rows");

  Array<float> out({int(kept.size()), stack.hidden_size()});
  const Matrix from = matrix(x), to = matrix(out);
  {
    py::gil_scoped_release unlocked;
    stack.run(rows, from, groups, step ? &decoding : nullptr, kept, to, num_threads);
  }
  return out;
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
  m.def("pick_tokens", &pick_tokens);
  py::class_<BoundLinear>(m, "Linear", py::module_local())
      .def(py::init(&make_linear), "gains"_a, "block_mixer"_a, "codes"_a, "scales"_a, "bias"_a,
           "in_features"_a, "norm"_a, "norm_eps"_a, "activation"_a)
      .def("__call__", &run_linear, "x"_a, "num_threads"_a);
  py::class_<BoundStack>(m, "Stack", py::module_local())
      .def(py::init(&make_stack), "layers"_a, "num_heads"_a, "num_kv_heads"_a, "head_size"_a)
      .def("__call__", &run_stack, "x"_a, "groups"_a, "wanted"_a, "decoding"_a, "num_threads"_a);
}
