// The library's entry points: a layer is cut into tasks, which torch's own threads take in turn.
// It needs only standard C++ and the extensions of GCC and Clang, so it builds on any system.
#include <chrono>
#include <new>

#include "attention.h"
#include "channelwise.h"
#include "direct.h"
#include "elementwise.h"
#include "moments.h"
#include "norm.h"
#include "resample.h"
#include "winograd.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

// torch_parallel_for. It may give a thread several indices, so threads never wait for each other.
typedef int32_t ParallelFor(i64 begin, i64 end, i64 grain, void (*)(i64, i64, void *), void *);

// Tasks that one thread begins with. They are about the same pixels in every layer and step, so
// it mostly reads what it wrote. A thread that has none left takes those of the others.
struct alignas(64) Share {
  i64 next, end;
};

struct Job {
  const Layer &layer;
  const View *tensors;
  Share *shares;
  float *partials; // of moments, for each task
  int threads, status;
  i64 counts[AXES]; // of tasks along each axis
};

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

static void perform(Task &task) {
  const Layer &layer = task.layer;
  switch (layer.kind) {
  case DIRECT:
    return direct(task);
  case WINOGRAD:
    return winograd(task);
  case DEPTHWISE:
    return channelwise<DEPTHWISE>(task);
  case MAXIMUM:
    return channelwise<MAXIMUM>(task);
  case ELEMENTWISE:
    return elementwise(task);
  case RESAMPLE:
    return resample(task);
  case NORM:
    return norm(task);
  case ATTENTION:
    return attention(task);
  case COPY:
    return gather(task, layer.input, task.box, locate_result(task));
  }
}

static Task task_at(const Job &job, i64 index, float *scratch, jmp_buf *escape) {
  const Layer &layer = job.layer;
  Task task = {layer, job.tensors, {}, {}, 0, 0, 0, false, scratch, scratch + layer.scratch, escape};
  // Tasks that follow each other share their weights, or for Winograd their transformed input.
  const Axis parted = (Axis)layer.parted, one = parted == H ? W : H, other = parted == D ? W : D;
  const Axis fastest_first[2][AXES] = {{one, other, C, parted, N}, {C, one, other, parted, N}};
  for (Axis a : fastest_first[layer.kind == WINOGRAD]) {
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
static __attribute__((noinline)) void take_tasks(Job &job, i64 own, float *scratch,
                                                 jmp_buf *escape) {
  Box last = {};
  for (int turn = 0; turn < job.threads; turn++) {
    Share &share = job.shares[(own + turn) % job.threads];
    while (__atomic_load_n(&share.next, __ATOMIC_RELAXED) < share.end) {
      i64 index = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED);
      if (index >= share.end) break;
      Task task = task_at(job, index, scratch, escape);
      task.repeats = job.layer.type == FLOAT32 && !memcmp(&task.box, &last, sizeof last);
      last = task.box;
      if (job.layer.kind <= WINOGRAD && index + 1 < share.end) {
        const Task next = task_at(job, index + 1, scratch, escape);
        task.next = next.box, task.next_first = next.first;
      }
      if (job.partials)
        partial_moments(task, job.partials + index * partial_floats(job.layer));
      else if (job.layer.type == FLOAT32)
        perform(task);
      else
        perform_in_scratch(task, perform);
    }
  }
}

static void work(i64 own, i64, void *argument) {
  Job &job = *(Job *)argument;
  float *scratch = own_scratch.at_least(job.layer.scratch);
  if (!scratch) return __atomic_store_n(&job.status, NO_MEMORY, __ATOMIC_RELAXED);
  jmp_buf escape;
  if (setjmp(escape)) return __atomic_store_n(&job.status, SHORT_SCRATCH, __ATOMIC_RELAXED);
  take_tasks(job, own, scratch, &escape);
}

// `slots` has the result, then the layer's other tensors. Returns a Status.
static int launch(const Layer *layer, const Slot *slots, const i64 *words,
                  ParallelFor *parallel_for, int threads) {
  View tensors[layer->tensors];
  for (i64 t = 0; t < layer->tensors; t++) {
    const Slot &slot = slots[t];
    tensors[t].data = (float *)(words[slot.word] + slot.offset);
    for (int a = 0; a < AXES; a++)
      tensors[t].step[a] =
          slot.step[a] * (slot.dim[a] < 0 ? 1 : words[slot.word + 1 + slot.dim[a]]);
  }
  Job job = {*layer, tensors, nullptr, nullptr, threads, DONE, {}};
  i64 total = job.counts[C] = (layer->panel_count + layer->task_panels - 1) / layer->task_panels;
  for (int a = 0; a < C; a++)
    total *= job.counts[a] = (layer->size[a] + layer->box[a] - 1) / layer->box[a];
  Share shares[threads];
  for (int t = 0; t < threads; t++) shares[t] = {total * t / threads, total * (t + 1) / threads};
  job.shares = shares;
  if ((layer->kind == MOMENTS || layer->kind == SUMS) &&
      !(job.partials = (float *)malloc(total * partial_floats(*layer) * 4)))
    return NO_MEMORY;
  if (threads == 1 || total == 1)
    work(0, threads, &job);
  else if (parallel_for(0, threads, 1, work, &job))
    job.status = NO_MEMORY; // for threads: `work` throws nothing
  if (job.partials && job.status == DONE)
    merge_moments(*layer, job.partials, total / layer->size[N], tensors[0]);
  free(job.partials);
  return job.status;
}

static i64 now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

EXPORT int run(const Call *calls, int count, const i64 *words, ParallelFor *parallel_for,
               int threads) {
  for (const Call *call = calls; call < calls + count; call++) {
    const Slot *slots = call->slots;
    for (Layer *layer = call->layers; layer < call->layers + call->count; slots += layer++->tensors) {
      const i64 start = now();
      if (int status = launch(layer, slots, words + call->word, parallel_for, threads)) return status;
      __atomic_fetch_add(&layer->nanoseconds, now() - start, __ATOMIC_RELAXED);
    }
  }
  return DONE;
}

EXPORT int lanes() { return LANES; }
EXPORT int pixels(int vectors) { return pixels_for(vectors); }
