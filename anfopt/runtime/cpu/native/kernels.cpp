// The library's entry points: layers are cut into tasks, which torch's own threads take in turn.
// It needs only standard C++ and the extensions of GCC and Clang, so it builds on any system.
#include "team.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

// torch_parallel_for.
typedef int32_t ParallelFor(i64 begin, i64 end, i64 grain, void (*)(i64, i64, void *), void *);

const int MOST_JOBS = 128; // of one team

// Only the last job may reduce. Returns a Status.
static int run_jobs(Job *jobs, i64 count, ParallelFor *parallel_for, i64 threads) {
  i64 most_tasks = 0;
  for (const Job *job = jobs; job < jobs + count; job++) most_tasks = most(most_tasks, job->total);
  threads = least(threads, most_tasks);
  Job &last = jobs[count - 1];
  if (last.reduces())
    last.partials = new (std::nothrow) float[last.total * partial_floats(*last.layer)];
  Team team = {jobs, count, threads, new (std::nothrow) Counter[count * (threads + 1)], DONE};
  if (!team.counters || (last.reduces() && !last.partials))
    team.fail(NO_MEMORY);
  else if (threads == 1)
    work(0, 1, &team);
  else if (parallel_for(0, threads, 1, work, &team))
    team.fail(NO_MEMORY); // for threads: `work` throws nothing
  if (last.reduces() && team.status == DONE) last.merge();
  delete[] team.counters;
  delete[] last.partials;
  return team.status;
}

EXPORT int run(const Call *calls, int count, const i64 *words, ParallelFor *parallel_for,
               int threads) {
  Job jobs[MOST_JOBS];
  i64 listed = 0;
  for (const Call *call = calls; call < calls + count; call++) {
    const Slot *slots = call->slots;
    for (Layer *layer = call->layers; layer < call->layers + call->count;
         slots += layer++->tensors) {
      jobs[listed++] = job_of(layer, slots, words + call->word);
      if (listed < MOST_JOBS && !jobs[listed - 1].reduces()) continue;
      if (int status = run_jobs(jobs, listed, parallel_for, threads)) return status;
      listed = 0;
    }
  }
  return listed ? run_jobs(jobs, listed, parallel_for, threads) : DONE;
}

EXPORT int lanes() { return LANES; }
EXPORT int pixels(int vectors) { return pixels_for(vectors); }
