// Threads that go through the same series of loops, sharing each.
//
// A decode step is hundreds of loops of some microseconds. OpenMP's barriers sleep as soon as a
// process has more threads than cores, and wait for every thread. These wait only for the work, so
// a thread that the system has put aside holds no one up.
#pragma once

#include <algorithm>
#include <atomic>
#include <thread>

#include "simd.h"

namespace magus::cpu {

class Team {
 public:
  // Each thread calls `work(team)`, which may change nothing outside `for_each`.
  template <class Work>
  static void run(int num_threads, Work work) {
    Progress progress;
#pragma omp parallel num_threads(num_threads)
    {
      Team team(progress, num_threads);
      work(team);
    }
  }

  int size() const { return num_threads_; }

  // Returns once some thread has called `item(i)` for each i below `count`.
  template <class Item>
  void for_each(int count, Item item) {
    const std::int64_t first = end_;
    end_ += count;
    for (std::int64_t next = progress_.claimed; next < end_;) {
      // Long runs first, which stream through memory, and short ones to finish together.
      const std::int64_t run = std::max<std::int64_t>(1, (end_ - next) / (num_threads_ + 1));
      if (!progress_.claimed.compare_exchange_weak(next, next + run)) continue;
      for (std::int64_t i = next; i < next + run; ++i) item(static_cast<int>(i - first));
      progress_.done += run;
      next = progress_.claimed;
    }
    for (int spins = 0; spins < kSpinsBeforeYield && progress_.done < end_; ++spins) _mm_pause();
    while (progress_.done < end_) std::this_thread::yield();
  }

 private:
  static constexpr int kSpinsBeforeYield = 2000;  // some tens of microseconds

  struct Progress {  // in items, counted on through all the loops
    alignas(kLineBytes) std::atomic<std::int64_t> claimed = 0;
    alignas(kLineBytes) std::atomic<std::int64_t> done = 0;
  };

  Team(Progress& progress, int num_threads) : progress_(progress), num_threads_(num_threads) {}

  Progress& progress_;
  int num_threads_;
  std::int64_t end_ = 0;
};

}  // namespace magus::cpu
