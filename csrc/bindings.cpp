// magus_runtime._core. Only conversions live here; the headers document the behaviour.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "beam_scheduler.h"
#include "prefix_tree.h"

namespace py = pybind11;
using namespace py::literals;

namespace magus {
namespace {

constexpr py::ssize_t kKeyWords = std::tuple_size_v<TokenKey>;

using KeyArray = py::array_t<std::int64_t, py::array::c_style>;

std::span<const TokenKey> as_keys(const KeyArray& array) {
  if (array.ndim() != 2 || array.shape(1) != kKeyWords) {
    throw std::invalid_argument("keys must have the shape (tokens, KEY_WORDS)");
  }
  return {reinterpret_cast<const TokenKey*>(array.data()), static_cast<size_t>(array.shape(0))};
}

py::array_t<Slot> as_array(const std::vector<Slot>& slots) {
  return py::array_t<Slot>(static_cast<py::ssize_t>(slots.size()), slots.data());
}

std::vector<Action> as_list(ActionSet set) {
  std::vector<Action> actions;
  for (Action action = 0; action < kMaxActions; ++action) {
    if (set >> action & 1) actions.push_back(action);
  }
  return actions;
}

void bind_beam_scheduler(py::module_& m) {
  py::enum_<Expansion>(m, "Expansion")
      .value("selector", Expansion::kSelector)
      .value("all", Expansion::kAll);
  py::enum_<Stop>(m, "Stop")
      .value("threshold", Stop::kThreshold)
      .value("depth", Stop::kDepth)
      .value("exhausted", Stop::kExhausted)
      .value("deadline", Stop::kDeadline);
  py::class_<Node>(m, "Node")
      .def_readonly("parent", &Node::parent)
      .def_readonly("score", &Node::score)
      .def_property_readonly("actions", [](const Node& node) { return as_list(node.actions); });
  py::class_<BeamScheduler>(m, "BeamScheduler")
      .def(py::init([](int actions, int width, int depth, double threshold, Expansion expansion,
                       bool ordered) {
             return BeamScheduler({actions, width, depth, threshold, expansion, ordered});
           }),
           "num_actions"_a, "beam_width"_a, "max_depth"_a, "threshold"_a, "expansion"_a,
           "ordered"_a = false)
      .def("report", &BeamScheduler::report, "node"_a, "score"_a)
      .def("expand", &BeamScheduler::expand, "rankings"_a)
      .def("expire", &BeamScheduler::expire)
      .def_property_readonly("best", &BeamScheduler::best)
      .def_property_readonly("beam", &BeamScheduler::beam)
      // By value: a reference into the vector would dangle when it grows.
      .def_property_readonly("nodes", [](const BeamScheduler& self) { return self.nodes(); })
      .def_property_readonly("stop", &BeamScheduler::stop);
}

void bind_prefix_tree(py::module_& m) {
  m.attr("ROOT") = kRoot;
  m.attr("KEY_WORDS") = kKeyWords;
  py::class_<PrefixTree>(m, "PrefixTree")
      .def(py::init<int>(), "capacity"_a)
      .def("match",
           [](const PrefixTree& self, Slot parent, const KeyArray& keys) {
             return as_array(self.match(parent, as_keys(keys)));
           })
      .def("fork", [](PrefixTree& self, Slot parent,
                      const KeyArray& keys) { return as_array(self.fork(parent, as_keys(keys))); })
      .def("advance",  // with an index, since slicing in Python would take longer than the call
           [](PrefixTree& self, Slot tip, const KeyArray& keys, std::size_t index) {
             const auto all = as_keys(keys);
             if (index >= all.size()) throw std::out_of_range("there is no such key");
             return self.advance(tip, all[index]);
           })
      .def("rename", &PrefixTree::rename)
      .def("commit", &PrefixTree::commit)
      .def("rollback", &PrefixTree::rollback)
      .def("is_reserved", &PrefixTree::is_reserved)
      .def("pin", &PrefixTree::pin)
      .def("unpin", &PrefixTree::unpin)
      .def("evict", &PrefixTree::evict)
      .def("violations", &PrefixTree::violations)
      .def_property_readonly("capacity", &PrefixTree::capacity)
      .def_property_readonly("num_free", &PrefixTree::num_free)
      .def_property_readonly("num_held", &PrefixTree::num_held)
      .def_property_readonly("num_available", &PrefixTree::num_available);
}

}  // namespace
}  // namespace magus

PYBIND11_MODULE(_core, m) {
  magus::bind_beam_scheduler(m);
  magus::bind_prefix_tree(m);
}
