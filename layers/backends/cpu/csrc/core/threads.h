// Work sharing on torch's own threads.
#pragma once

#include "core/types.h"

class Barrier;

struct Worker {
  int id, team;
  Barrier* barrier = nullptr;

  // This worker's part of [0, count) is [begin(count), end(count)).
  Index begin(Index count) const { return count * id / team; }
  Index end(Index count) const { return count * (id + 1) / team; }

  void wait_for_team() const;
};

// Finds torch's thread pool, or sets an ImportError.
bool connect_to_thread_pool();
// Calls `work(context, worker)` for each worker of a team, all at the same time.
void run_on_team(int threads, void (*work)(void*, Worker), void* context);

namespace {

// Waking the pool costs about as much as this many elementary steps.
constexpr Index PARALLEL_WORK = 1 << 15;

// Chooses all threads or one: torch wakes its whole pool for a team of any size.
inline int team_size(int threads, Index work) { return work < PARALLEL_WORK ? 1 : threads; }

template <class Body>
void call_body(void* body, Worker worker) {
  (*static_cast<Body*>(body))(worker);
}

// The team may be smaller than `threads`, and no result depends on its size.
template <class Body>
void in_parallel(int threads, Body body) {
  run_on_team(threads, call_body<Body>, &body);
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
