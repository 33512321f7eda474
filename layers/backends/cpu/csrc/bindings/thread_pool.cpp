// Runs teams through `torch_parallel_for`, a function of torch's stable C ABI.
//
// A pool of our own would fight torch's for the cores, and so would a second OpenMP runtime.
#include "bindings/dlpack.h"

#ifdef _WIN32
#define NOMINMAX
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "core/threads.h"

namespace {

int32_t (*parallel_for)(Index begin, Index end, Index grain, void (*)(Index, Index, void*), void* context);

// OpenMP gives each calling thread its own workers. torch's other pool has one set, which two teams could
// each hold half of, and wait for the other half for ever.
bool pool_is_shared;
std::mutex shared_pool;

void* find_in_torch(const char* name) {
#ifdef _WIN32
  return reinterpret_cast<void*>(GetProcAddress(GetModuleHandleA("torch_cpu.dll"), name));
#else
  // Any function of torch leads to a library, and `dlsym` also searches those that it depends on.
  Dl_info found;
  if (!dladdr(reinterpret_cast<void*>(dlpack::exchange->describe), &found)) return nullptr;
  void* library = dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  return library ? dlsym(library, name) : nullptr;
#endif
}

double seconds_now() {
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

}  // namespace

class alignas(64) Barrier {
 public:
  double waited = 0;  // These are the seconds that the first worker has spent here.

  void wait(const Worker& worker) {
    const unsigned round = round_.load(std::memory_order_relaxed);
    if (arrived_.fetch_add(1, std::memory_order_acq_rel) == worker.team - 1) {
      arrived_.store(0, std::memory_order_relaxed);
      return round_.store(round + 1, std::memory_order_release);
    }
    const double start = seconds_now();
    double now = start;
    while (round_.load(std::memory_order_acquire) == round) {
      if (now - start > LONGEST_SPIN) std::this_thread::yield();
      now = seconds_now();
    }
    if (worker.id == 0) waited += now - start;
  }

 private:
  // After this many seconds, the worker that is missing may be waiting for our core.
  static constexpr double LONGEST_SPIN = 1e-4;
  std::atomic<int> arrived_{0};
  std::atomic<unsigned> round_{0};
};

void Worker::wait_for_team() const {
  if (team > 1) barrier->wait(*this);
}

namespace {

// torch cuts a range into equal parts, one for each thread that it can spare, and may spare fewer than we ask
// for. The range is so long that each part's length tells how many parts there are.
constexpr Index GRAIN = 1 << 30;

struct Team {
  void (*work)(void*, Worker);
  void* context;
  Index range;
  double worked = 0;  // These are the first worker's seconds, with its waits.
  Barrier barrier{};
};

void run_part(Index begin, Index end, void* context) {
  Team& team = *static_cast<Team*>(context);
  const auto parts_in = [length = end - begin](Index span) {
    return static_cast<int>((span + length / 2) / length);
  };
  const double start = begin == 0 ? seconds_now() : 0;
  team.work(team.context, Worker{parts_in(begin), parts_in(team.range), &team.barrier});
  if (begin == 0) team.worked = seconds_now() - start;
}

}  // namespace

void run_on_team(int threads, void (*work)(void*, Worker), void* context) {
  thread_local Teamwork teamwork;
  if (threads == 1 || !teamwork.pays(seconds_now(), threads)) return work(context, Worker{0, 1});
  std::unique_lock lock(shared_pool, std::defer_lock);
  if (pool_is_shared) lock.lock();

  Team team{work, context, threads * GRAIN};
  const double start = seconds_now();
  if (parallel_for(0, team.range, GRAIN, run_part, &team) != 0)
    throw std::runtime_error("torch_parallel_for failed");
  const double end = seconds_now(), worked = team.worked - team.barrier.waited;
  teamwork.note(end, worked, end - start - worked);
}

bool connect_to_thread_pool() {
  PyObject* config = PyImport_ImportModule("torch.__config__");
  PyObject* description = config ? PyObject_CallMethod(config, "parallel_info", nullptr) : nullptr;
  const char* text = description ? PyUnicode_AsUTF8AndSize(description, nullptr) : nullptr;
  pool_is_shared = !text || !std::strstr(text, "parallel backend: OpenMP");
  Py_XDECREF(description);
  Py_XDECREF(config);
  if (!text) return false;
  parallel_for = reinterpret_cast<decltype(parallel_for)>(find_in_torch("torch_parallel_for"));
  if (!parallel_for) PyErr_SetString(PyExc_ImportError, "this torch does not export torch_parallel_for");
  return parallel_for;
}
