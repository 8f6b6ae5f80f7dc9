// How threads work through a list of jobs together, without returning to torch in between.
//
// A thread only ever waits for tasks that another has begun, or that belong to the first. So all is
// done however few threads come, and in whatever order.
#pragma once
#include <chrono>
#include <new>
#include <thread>

#include "job.h"

// Each thread keeps one block for all layers, so that it stays in that thread's cache.
class Scratch {
  static constexpr std::align_val_t CACHE_LINE{64};
  float *block = nullptr;
  i64 held = 0;

public:
  ~Scratch() { operator delete(block, CACHE_LINE); }

  float *at_least(i64 floats) {
    if (block && held >= floats) return block;
    operator delete(block, CACHE_LINE);
    held = round_up(floats, 16);
    return block = (float *)operator new(4 * held, CACHE_LINE, std::nothrow);
  }
};

static thread_local Scratch own_scratch;

// A count that threads add to, on a cache line of its own.
struct alignas(64) Counter {
  i64 value = 0;

  i64 get() const { return __atomic_load_n(&value, __ATOMIC_ACQUIRE); }
  i64 add(i64 more) { return __atomic_fetch_add(&value, more, __ATOMIC_ACQ_REL); }
};

// For each job there is a counter of what is done, and then one for each thread, of the tasks that
// have been taken from its share.
struct Team {
  const Job *jobs;
  i64 count, threads;
  Counter *counters;
  int status;

  Counter &done(i64 job) const { return counters[job * (threads + 1)]; }
  Counter &taken(i64 job, i64 thread) const { return counters[job * (threads + 1) + 1 + thread]; }
  bool has_failed() const { return __atomic_load_n(&status, __ATOMIC_RELAXED) != DONE; }
  void fail(Status why) { __atomic_store_n(&status, why, __ATOMIC_RELAXED); }
};

static i64 now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Adds the time `since` to a layer's, and returns the time now.
static i64 charge(Layer &layer, i64 since) {
  const i64 end = now();
  __atomic_fetch_add(&layer.nanoseconds, end - since, __ATOMIC_RELAXED);
  return end;
}

INLINE void rest() {
#ifdef __AVX__
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns false if a thread has failed.
static bool await_job(const Team &team, i64 number) {
  const Job &job = team.jobs[number];
  for (i64 spins = 0; team.done(number).get() < job.total; spins++) {
    if (team.has_failed()) return false;
    spins < 5000 ? rest() : std::this_thread::yield(); // the other may be waiting for a core
  }
  return true;
}

// A thread's own share has about the same pixels in every layer and step, so it mostly reads what
// it wrote. When none of that is left, it takes from the others.
static void take_tasks(const Team &team, i64 number, i64 own, const Task &blank) {
  const Job &job = team.jobs[number];
  auto start_of = [&](i64 thread) {
    return (job.total * thread + team.threads - 1) / team.threads;
  };
  Box last = {};
  i64 count = 0;
  for (i64 turn = 0; turn < team.threads; turn++) {
    const i64 thread = (own + turn) % team.threads, start = start_of(thread),
              end = start_of(thread + 1);
    Counter &taken = team.taken(number, thread);
    for (i64 index; start + taken.get() < end && (index = start + taken.add(1)) < end; count++)
      job.run(blank, last, index, end);
  }
  if (count) team.done(number).add(count);
}

// Never inlined: compilers optimize little in a function that sets a jump. The first thread keeps
// the time of each layer, which runs until the next may begin.
NOINLINE void take_jobs(Team &team, i64 own, jmp_buf *escape) {
  i64 finished = 0, since = now();
  for (i64 number = 0; number < team.count; number++) {
    const Job &job = team.jobs[number];
    const Layer &layer = *job.layer;
    if (own && job.total == 1) continue;
    float *scratch = own_scratch.at_least(layer.scratch);
    if (!scratch) return team.fail(NO_MEMORY);
    View tensors[layer.tensors];
    job.find(tensors);
    if (number + 1 < team.count) __builtin_prefetch(&team.taken(number + 1, own), 1);
    for (; finished < number - layer.overlaps; finished++)
      if (!await_job(team, finished)) return;
    if (!own && number) since = charge(*team.jobs[number - 1].layer, since);
    take_tasks(team, number, own,
               {layer, tensors, {}, {}, 0, 0, 0, false, scratch, scratch + layer.scratch, escape});
  }
  if (!own && await_job(team, team.count - 1)) charge(*team.jobs[team.count - 1].layer, since);
}

static void work(i64 own, i64, void *argument) {
  Team &team = *(Team *)argument;
  jmp_buf escape;
  if (setjmp(escape)) return team.fail(SHORT_SCRATCH);
  take_jobs(team, own, &escape);
}
