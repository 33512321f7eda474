// Work sharing on the OpenMP pool, which is torch's own when both load the same runtime.
#pragma once

#include "core/types.h"

namespace {

// Waking the pool costs about as much as this many elementary steps.
constexpr Index PARALLEL_WORK = 1 << 15;

// Chooses all threads or one: OpenMP rebuilds its pool whenever the size of the team changes.
inline int team_size(int threads, Index work) { return work < PARALLEL_WORK ? 1 : threads; }

inline double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A team waits for all of its threads, so on a busy machine one that is not running stalls every launch.
// This weighs what the team saves against what it waits, and works alone for a while when that is a loss.
class Teamwork {
 public:
  bool pays(double now, int team) {
    if (team != team_) {
      *this = Teamwork();
      team_ = team;
    }
    return now >= alone_until_;
  }

  void note(double now, double worked, double waited) {
    savings_ += worked * (team_ - 1) - waited;
    if (savings_ >= MOST_SAVINGS) {
      savings_ = MOST_SAVINGS;
      pause_ = SHORTEST_PAUSE;
    } else if (savings_ < -MOST_LOSS) {
      alone_until_ = now + pause_;
      savings_ = 0;
      pause_ = std::min(2 * pause_, LONGEST_PAUSE);
    }
  }

 private:
  // These are seconds. The savings let a team ride out the odd stall of an idle machine.
  static constexpr double MOST_SAVINGS = 0.05, MOST_LOSS = 0.005, SHORTEST_PAUSE = 0.05, LONGEST_PAUSE = 1.6;
  int team_ = 0;
  double savings_ = MOST_SAVINGS, alone_until_ = 0, pause_ = SHORTEST_PAUSE;
};

struct Worker {
  int id, team;
  double* waited = nullptr;  // by the calling thread

  // This worker's part of [0, count) is [begin(count), end(count)).
  Index begin(Index count) const { return count * id / team; }
  Index end(Index count) const { return count * (id + 1) / team; }

  void wait_for_team() const {
    if (team == 1) return;
    const double start = waited ? seconds_now() : 0;
#pragma omp barrier
    if (waited) *waited += seconds_now() - start;
  }
};

inline Teamwork& teamwork() {
  thread_local Teamwork own;
  return own;
}

// The team may be smaller than `threads`, and no result depends on its size.
template <class Body>
void in_parallel(int threads, Body body) {
#ifdef _OPENMP
  if (const double start = threads > 1 ? seconds_now() : 0; threads > 1 && teamwork().pays(start, threads)) {
    double worked = 0, waited = 0;
#pragma omp parallel num_threads(threads)
    {
      const int id = omp_get_thread_num();
      const double begun = id == 0 ? seconds_now() : 0;
      body(Worker{id, omp_get_num_threads(), id == 0 ? &waited : nullptr});
      if (id == 0) worked = seconds_now() - begun - waited;
    }
    const double end = seconds_now();
    return teamwork().note(end, worked, end - start - worked);
  }
#endif
  body(Worker{0, 1});
}

// Hands out 0, 1, 2, ... to whichever worker is free.
struct Queue {
  Index next = 0;

  Index take() { return __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED); }
};

// Hands out [0, count) as one long run for each worker, which is how memory streams best. A worker that
// has finished its own helps with the others'.
class Shares {
 public:
  Shares(Index count, int threads) : shares_(threads) {
    for (int id = 0; id < threads; id++)
      shares_[id] = {{Worker{id, threads}.begin(count)}, Worker{id, threads}.end(count)};
  }

  template <class Body>
  void work(Worker worker, Body body) {
    for (size_t i = 0; i < shares_.size(); i++) {
      Share& share = shares_[(worker.id + i) % shares_.size()];
      for (Index task; (task = share.queue.take()) < share.end;) body(task);
    }
  }

 private:
  struct alignas(64) Share {
    Queue queue;
    Index end;
  };
  std::vector<Share> shares_;
};

}  // namespace
