#include "prefix_tree.h"

#include <algorithm>
#include <stdexcept>

namespace magus {

std::size_t PrefixTree::EdgeHash::operator()(const Edge& edge) const {
  constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  auto hash = static_cast<std::uint64_t>(edge.parent);
  for (std::int64_t word : edge.key) hash = hash * kGoldenRatio + static_cast<std::uint64_t>(word);
  return hash ^ (hash >> 32);
}

PrefixTree::PrefixTree(int capacity) {
  if (capacity < 1) throw std::invalid_argument("the pool must hold a token");
  nodes_.resize(capacity);
  children_.reserve(capacity);
  // Low slots go first, so that a pool's untouched pages stay unmapped.
  for (Slot slot = capacity - 1; slot >= 0; --slot) free_.push_back(slot);
}

std::vector<Slot> PrefixTree::match(Slot parent, std::span<const TokenKey> keys) const {
  require_live(parent);
  std::vector<Slot> path;
  for (const TokenKey& key : keys) {
    const auto child = children_.find({parent, key});
    if (child == children_.end()) break;
    path.push_back(parent = child->second);
  }
  return path;
}

std::vector<Slot> PrefixTree::fork(Slot parent, std::span<const TokenKey> keys) {
  require_live(parent);
  if (!keys.empty() && children_.contains({parent, keys.front()})) {
    throw std::logic_error("the branch exists already");
  }
  std::vector<Slot> branch;
  hold(parent);  // or making room could evict it
  Slot tip = parent;
  for (const TokenKey& key : keys) {
    if (free_.empty() && evict(1) == 0) break;
    const Slot slot = free_.back();
    free_.pop_back();
    nodes_[slot] = {.edge = {tip, key}, .state = State::kReserved, .holds = 1, .idle_pos = {}};
    children_.emplace(nodes_[slot].edge, slot);
    hold(tip);
    reserved_.push_back(slot);
    branch.push_back(tip = slot);
  }
  release(parent);
  return branch;
}

std::pair<Slot, bool> PrefixTree::advance(Slot tip, const TokenKey& key) {
  if (tip != kRoot) require_pinned(tip);
  auto path = match(tip, {&key, 1});
  const bool is_new = path.empty();
  if (is_new) path = fork(tip, {&key, 1});
  if (path.empty()) throw std::logic_error("the pool is full");
  pin(path[0]);
  unpin(tip);
  return {path[0], is_new};
}

void PrefixTree::rename(Slot slot, std::int64_t token) {
  if (slot == kRoot) throw std::out_of_range("the root has no token");
  require_live(slot);
  Edge edge = nodes_[slot].edge;
  edge.key[0] = token;
  if (children_.emplace(edge, slot).second) children_.erase(std::exchange(nodes_[slot].edge, edge));
}

void PrefixTree::commit(int count) {
  if (count < 0 || count > std::ssize(reserved_)) throw std::logic_error("fewer are reserved");
  for (Slot slot : std::span(reserved_).first(count)) {
    nodes_[slot].state = State::kCached;
    release(slot);
  }
  reserved_.erase(reserved_.begin(), reserved_.begin() + count);
}

bool PrefixTree::is_reserved(Slot slot) const {
  require_live(slot);
  return slot != kRoot && nodes_[slot].state == State::kReserved;
}

void PrefixTree::rollback() {
  if (std::ranges::any_of(reserved_, [this](Slot slot) { return nodes_[slot].pins > 0; })) {
    throw std::logic_error("a reserved slot is still pinned");
  }
  for (; !reserved_.empty(); reserved_.pop_back()) {
    release(reserved_.back());
    free_idle(reserved_.back());
  }
}

void PrefixTree::pin(Slot slot) {
  require_live(slot);
  if (slot == kRoot) return;
  ++nodes_[slot].pins;
  hold(slot);
}

void PrefixTree::unpin(Slot slot) {
  if (slot == kRoot) return;
  require_pinned(slot);
  --nodes_[slot].pins;
  release(slot);
}

int PrefixTree::evict(int count) {
  int evicted = 0;
  for (; evicted < count && !idle_.empty(); ++evicted) free_idle(idle_.front());
  return evicted;
}

void PrefixTree::require_live(Slot slot) const {
  if (slot == kRoot) return;
  if (slot < 0 || slot >= capacity() || nodes_[slot].state == State::kFree) {
    throw std::out_of_range("slot " + std::to_string(slot) + " is not in the tree");
  }
}

void PrefixTree::require_pinned(Slot slot) const {
  require_live(slot);
  if (nodes_[slot].pins == 0) throw std::logic_error("the slot is not pinned");
}

// Both walks end at the first slot that was, or stays, held: moving a pin down costs O(1).
void PrefixTree::hold(Slot slot) {
  for (; slot != kRoot && nodes_[slot].holds++ == 0; slot = nodes_[slot].edge.parent) {
    idle_.erase(nodes_[slot].idle_pos);
  }
}

void PrefixTree::release(Slot slot) {
  for (; slot != kRoot && --nodes_[slot].holds == 0; slot = nodes_[slot].edge.parent) {
    nodes_[slot].idle_pos = idle_.insert(idle_.end(), slot);
  }
}

void PrefixTree::free_idle(Slot slot) {
  idle_.erase(nodes_[slot].idle_pos);
  children_.erase(nodes_[slot].edge);
  nodes_[slot] = {};
  free_.push_back(slot);
}

std::vector<std::string> PrefixTree::violations() const {
  // Where each slot stands in the three lists; kAbsent if in none of that kind.
  static constexpr int kAbsent = -1;
  const auto index_of = [this](const auto& slots) {
    std::vector<int> index(capacity(), kAbsent);
    int position = 0;
    for (Slot slot : slots) index[slot] = position++;
    return index;
  };
  const auto free_at = index_of(free_), reserved_at = index_of(reserved_),
             idle_at = index_of(idle_);

  std::vector<int> holds(capacity());
  std::size_t num_live = 0, num_reserved = 0, num_idle = 0;
  for (Slot slot = 0; slot < capacity(); ++slot) {
    const Node& node = nodes_[slot];
    holds[slot] += node.pins + (node.state == State::kReserved);
    if (node.holds > 0 && node.edge.parent != kRoot) ++holds[node.edge.parent];
    num_live += node.state != State::kFree;
    num_reserved += node.state == State::kReserved;
    num_idle += node.state == State::kCached && node.holds == 0;
  }

  std::vector<std::string> found;
  for (Slot slot = 0; slot < capacity(); ++slot) {
    const auto expect = [&](bool holds_true, const char* fault) {
      if (!holds_true) found.push_back("slot " + std::to_string(slot) + ": " + fault);
    };
    const Node& node = nodes_[slot];
    const bool is_idle = node.state == State::kCached && node.holds == 0;
    expect(node.holds == holds[slot], "wrong count of holds");
    expect((free_at[slot] != kAbsent) == (node.state == State::kFree), "wrong in the free list");
    expect((reserved_at[slot] != kAbsent) == (node.state == State::kReserved),
           "wrong in the reserved list");
    expect((idle_at[slot] != kAbsent) == is_idle, "wrong in the eviction queue");
    if (node.state == State::kFree) continue;

    const auto indexed = children_.find(node.edge);
    expect(indexed != children_.end() && indexed->second == slot, "unreachable from its parent");
    const Slot parent = node.edge.parent;
    if (parent == kRoot) continue;
    expect(nodes_[parent].state != State::kFree, "its parent is free");
    expect(node.state == State::kReserved || nodes_[parent].state == State::kCached,
           "cached below a slot that is not");
    expect(idle_at[parent] == kAbsent || idle_at[slot] < idle_at[parent],
           "its parent would be evicted first");
  }
  if (children_.size() != num_live || free_.size() + num_live != nodes_.size() ||
      reserved_.size() != num_reserved || idle_.size() != num_idle) {
    found.push_back("a list or the index has stale or repeated entries");
  }
  return found;
}

}  // namespace magus
