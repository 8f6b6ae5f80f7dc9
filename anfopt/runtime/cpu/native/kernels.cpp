// The library's entry points: a layer is cut into tasks, which torch's own threads take in turn.
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include "channelwise.h"
#include "direct.h"
#include "elementwise.h"
#include "moments.h"
#include "resample.h"
#include "winograd.h"

// GOMP_parallel and omp_get_thread_num, from the OpenMP runtime that torch has loaded.
struct Team {
  void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
  int (*member)();
};

// Tasks that one thread begins with. They are about the same columns in every layer and step, so
// it mostly reads what it wrote. A thread that has none left takes those of the others.
struct alignas(64) Share {
  i64 next, end;
};

struct Job {
  const Layer &layer;
  const View *tensors;
  const Team &team;
  Share *shares;
  float *partials; // of moments, for each task
  int threads, status;
  i64 counts[AXES]; // of tasks along each axis
};

static pthread_key_t scratch_key;
static __attribute__((constructor)) void start() { pthread_key_create(&scratch_key, free); }

// Each thread keeps one block for all layers, so that it stays in that thread's cache.
static float *scratch_for(i64 floats) {
  i64 *block = (i64 *)pthread_getspecific(scratch_key);
  if (!block || *block < floats) {
    free(block);
    block = (i64 *)aligned_alloc(64, round_up(floats, 16) * 4 + 64);
    pthread_setspecific(scratch_key, block);
    if (!block) return nullptr;
    *block = floats;
  }
  return (float *)block + 16;
}

static void perform(Task &task) {
  const Layer &layer = task.layer;
  switch (layer.kind) {
  case DIRECT:
    return direct(task);
  case WINOGRAD:
    return (layer.rows == 1 ? winograd<1> : layer.rows == 2 ? winograd<2> : winograd<4>)(task);
  case DEPTHWISE:
    return channelwise<DEPTHWISE>(task);
  case MAXIMUM:
    return channelwise<MAXIMUM>(task);
  case ELEMENTWISE:
    return elementwise(task);
  case RESAMPLE:
    return resample(task);
  case COPY:
    return gather(layer.input, task.tensors, task.box, locate_result(task));
  }
}

static Task task_at(const Job &job, i64 index, float *scratch, jmp_buf *escape) {
  const Layer &layer = job.layer;
  Task task = {layer, job.tensors, {}, {}, 0, 0, scratch, scratch + layer.scratch, escape};
  const Axis fastest_first[] = {H, D, C, W, N};
  for (Axis a : fastest_first) {
    i64 place = index % job.counts[a];
    index /= job.counts[a];
    if (a == C) {
      task.first = place * layer.task_panels;
      task.last = least(task.first + layer.task_panels, layer.panel_count);
    }
    task.box.at[a] = a == C ? 0 : place * layer.box[a];
    task.box.size[a] = a == C ? layer.size[C] : least(layer.box[a], layer.size[a] - task.box.at[a]);
  }
  return task;
}

// Never inlined: compilers optimize little in a function that sets a jump.
static __attribute__((noinline)) void take_tasks(Job &job, float *scratch, jmp_buf *escape) {
  for (int turn = 0, own = job.team.member(); turn < job.threads; turn++) {
    Share &share = job.shares[(own + turn) % job.threads];
    while (__atomic_load_n(&share.next, __ATOMIC_RELAXED) < share.end) {
      i64 index = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED);
      if (index >= share.end) break;
      Task task = task_at(job, index, scratch, escape);
      if (job.layer.kind == WINOGRAD && index + 1 < share.end)
        task.next = task_at(job, index + 1, scratch, escape).box;
      if (job.partials)
        partial_moments(task, job.partials + index * partial_floats(job.layer));
      else
        perform(task);
    }
  }
}

static void work(void *argument) {
  Job &job = *(Job *)argument;
  float *scratch = scratch_for(job.layer.scratch);
  if (!scratch) return __atomic_store_n(&job.status, NO_MEMORY, __ATOMIC_RELAXED);
  jmp_buf escape;
  if (_setjmp(escape)) return __atomic_store_n(&job.status, SHORT_SCRATCH, __ATOMIC_RELAXED);
  take_tasks(job, scratch, &escape);
}

// `slots` has the result, then the layer's other tensors. Returns a Status.
static int launch(const Layer *layer, const Slot *slots, const i64 *words, const Team *team,
                  int threads) {
  View tensors[layer->tensors];
  for (i64 t = 0; t < layer->tensors; t++) {
    const Slot &slot = slots[t];
    tensors[t].data = (float *)(words[slot.word] + slot.offset);
    for (int a = 0; a < AXES; a++)
      tensors[t].step[a] = !slot.given        ? slot.step[a]
                           : slot.step[a] < 0 ? 0
                                              : words[slot.word + 1 + slot.step[a]];
  }
  Job job = {*layer, tensors, *team, nullptr, nullptr, threads, DONE, {}};
  i64 total = job.counts[C] = (layer->panel_count + layer->task_panels - 1) / layer->task_panels;
  for (int a = 0; a < C; a++)
    total *= job.counts[a] = (layer->size[a] + layer->box[a] - 1) / layer->box[a];
  Share shares[threads];
  for (int t = 0; t < threads; t++) shares[t] = {total * t / threads, total * (t + 1) / threads};
  job.shares = shares;
  if (layer->kind == MOMENTS &&
      !(job.partials = (float *)malloc(total * partial_floats(*layer) * 4)))
    return NO_MEMORY;
  if (threads > 1 && total > 1)
    team->parallel(work, &job, threads, 0);
  else
    work(&job);
  if (job.partials && job.status == DONE)
    merge_moments(*layer, job.partials, total / layer->size[N], tensors[0]);
  free(job.partials);
  return job.status;
}

static i64 now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ll + time.tv_nsec;
}

extern "C" int run(Layer *layers, int count, const Slot *slots, const i64 *words, const Team *team,
                   int threads) {
  for (Layer *layer = layers; layer < layers + count; slots += layer++->tensors) {
    i64 start = now();
    if (int status = launch(layer, slots, words, team, threads)) return status;
    __atomic_fetch_add(&layer->nanoseconds, now() - start, __ATOMIC_RELAXED);
  }
  return DONE;
}

extern "C" int lanes() { return LANES; }
extern "C" int pixels(int vectors) { return pixels_for(vectors); }

// The bytes of a core's second-level cache, or 0 where the system does not tell.
extern "C" int core_cache() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return most(sysconf(_SC_LEVEL2_CACHE_SIZE), 0);
#else
  return 0;
#endif
}
