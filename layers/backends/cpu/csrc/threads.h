// Work sharing on the OpenMP pool, which is torch's own when both load the same runtime.

// Waking the pool costs about as much as this many elementary steps.
constexpr Index PARALLEL_WORK = 1 << 15;

// All threads or one: OpenMP rebuilds its pool whenever the size of the team changes.
inline int team_size(int threads, Index work) { return work < PARALLEL_WORK ? 1 : threads; }

struct Worker {
  int id, team;

  // This worker's part of [0, count) is [begin(count), end(count)).
  Index begin(Index count) const { return count * id / team; }
  Index end(Index count) const { return count * (id + 1) / team; }

  void wait_for_team() const {
    if (team == 1) return;
#pragma omp barrier
  }
};

template <class Body>
void in_parallel(int threads, Body body) {
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    body(Worker{omp_get_thread_num(), omp_get_num_threads()});
    return;
  }
#endif
  body(Worker{0, 1});
}

// Hands out 0, 1, 2, ... to whichever worker is free.
struct Queue {
  Index next = 0;

  Index take() { return __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED); }
};
