// The library's entry points: a layer is cut into tasks, which torch's own threads take in turn.
#include <pthread.h>
#include <unistd.h>

#include "channelwise.h"
#include "direct.h"
#include "winograd.h"

// GOMP_parallel, as the OpenMP runtime that torch has loaded provides it.
typedef void Parallel(void (*)(void *), void *, unsigned threads, unsigned flags);

struct Job {
  const Layer &layer;
  const View *tensors;
  i64 counts[AXES], total, next, failed;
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
    return (layer.vectors == 1 ? direct<1> : layer.vectors == 2 ? direct<2> : direct<3>)(task);
  case WINOGRAD:
    return (layer.rows == 1 ? winograd<1> : layer.rows == 2 ? winograd<2> : winograd<4>)(task);
  case DEPTHWISE:
    return channelwise<DEPTHWISE>(task);
  case MAXIMUM:
    return channelwise<MAXIMUM>(task);
  case ELEMENTWISE:
    return elementwise(task);
  case COPY:
    return gather(layer.input, task.tensors, task.box, locate_result(task));
  }
}

static void work(void *argument) {
  Job &job = *(Job *)argument;
  const Layer &layer = job.layer;
  float *scratch = scratch_for(layer.scratch);
  if (!scratch) return __atomic_store_n(&job.failed, 1, __ATOMIC_RELAXED);
  for (i64 i; (i = __atomic_fetch_add(&job.next, 1, __ATOMIC_RELAXED)) < job.total;) {
    Task task = {layer, job.tensors, {}, 0, 0, scratch};
    for (int a = W; a >= N; i /= job.counts[a--]) {
      task.box.at[a] = i % job.counts[a] * layer.box[a];
      task.box.size[a] = least(layer.box[a], layer.size[a] - task.box.at[a]);
    }
    task.box.size[C] = layer.size[C];
    task.first = i * layer.task_panels;
    task.last = least(task.first + layer.task_panels, layer.panel_count);
    perform(task);
    if (task.scratch > scratch + layer.scratch) abort();  // tasks.py has counted wrongly
  }
}

// `words` holds each tensor's address and strides, the result first. Returns 1 if out of memory.
extern "C" int run(const Layer *layer, const i64 *words, Parallel *parallel, int threads) {
  View tensors[layer->tensors];
  for (i64 t = 0; t < layer->tensors; t++, words += 1 + layer->rank) {
    tensors[t].data = (float *)words[0];
    for (int a = 0; a < AXES; a++) tensors[t].step[a] = layer->dims[a] < 0 ? 0 : words[1 + layer->dims[a]];
  }
  Job job = {*layer, tensors, {}, (layer->panel_count + layer->task_panels - 1) / layer->task_panels, 0, 0};
  for (int a = 0; a < C; a++)
    job.total *= job.counts[a] = (layer->size[a] + layer->box[a] - 1) / layer->box[a];
  if (threads > 1 && job.total > 1)
    parallel(work, &job, threads, 0);
  else
    work(&job);
  return job.failed;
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
