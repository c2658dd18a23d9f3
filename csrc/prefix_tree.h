// Who owns which slot of the KV pool. The tensors themselves stay in the engine.
//
// A trie with one node per token, whose id is that token's slot. A sequence is the path from the
// root to its last slot, so branches share a prefix to the token and nothing is ever copied.
//
//   free --fork--> reserved --commit--> cached --evict--> free
//                      '------rollback------> free
//
// A slot is held while it, or anything below it, is pinned or reserved. Only unheld slots are
// evicted, leaves first, in the order in which they were let go.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace magus {

using Slot = std::int32_t;

inline constexpr Slot kRoot = -1;  // the parent of every first token

// The token id, then 256 bits for all else that its KV depends on: its media and its position.
using TokenKey = std::array<std::int64_t, 5>;

class PrefixTree {
 public:
  explicit PrefixTree(int capacity);

  // The slots of the longest prefix of `keys` that exists below `parent`, reserved ones included.
  // They can be evicted by the next fork() unless the last is pinned.
  std::vector<Slot> match(Slot parent, std::span<const TokenKey> keys) const;

  // Reserves a new branch below `parent`, evicting as needed. It is shorter than `keys` if the
  // pool runs out. The first key must be new there: match() first.
  std::vector<Slot> fork(Slot parent, std::span<const TokenKey> keys);

  // A decode step's match(), fork() and moving of the pin, in one. Returns the child of `tip` with
  // that key, and whether it was reserved just now. The pool must have room for it.
  std::pair<Slot, bool> advance(Slot tip, const TokenKey& key);

  // Tells a slot its token, if it was reserved under a placeholder while that was being sampled.
  // If a sibling has the token already, the slot keeps its placeholder and nobody matches it.
  void rename(Slot slot, std::int64_t token);

  // Two steps may be in flight. The older one, with the first `count` reserved slots, succeeded.
  void commit(int count);
  // A step failed, and all reserved slots go. Their pins must be gone.
  void rollback();
  bool is_reserved(Slot slot) const;

  // Pins count, and protect the whole path. Pinning kRoot does nothing.
  void pin(Slot slot);
  void unpin(Slot slot);

  // Frees up to `count` slots and returns how many.
  int evict(int count);

  int capacity() const { return static_cast<int>(nodes_.size()); }
  int num_free() const { return static_cast<int>(free_.size()); }
  int num_held() const { return capacity() - num_available(); }
  int num_available() const { return num_free() + static_cast<int>(idle_.size()); }

  // Recomputes all derived state from the parent links and describes each disagreement.
  std::vector<std::string> violations() const;

 private:
  enum class State : std::uint8_t { kFree, kReserved, kCached };

  struct Edge {
    Slot parent = kRoot;
    TokenKey key{};
    bool operator==(const Edge&) const = default;
  };

  struct EdgeHash {
    std::size_t operator()(const Edge& edge) const;
  };

  struct Node {
    Edge edge;
    State state = State::kFree;
    int pins = 0;
    int holds = 0;                       // pins + held children + 1 if reserved
    std::list<Slot>::iterator idle_pos;  // valid while cached and unheld
  };

  void require_live(Slot slot) const;
  void require_pinned(Slot slot) const;
  void hold(Slot slot);
  void release(Slot slot);
  void free_idle(Slot slot);

  std::vector<Node> nodes_;
  std::unordered_map<Edge, Slot, EdgeHash> children_;
  std::vector<Slot> free_;
  std::vector<Slot> reserved_;  // parents before children
  // Unheld slots. A child is let go before its parent, so the front is always a leaf.
  std::list<Slot> idle_;
};

}  // namespace magus
