// One layer on given tensors, cut into tasks.
#pragma once
#include "attention.h"
#include "channelwise.h"
#include "direct.h"
#include "elementwise.h"
#include "moments.h"
#include "norm.h"
#include "resample.h"
#include "winograd.h"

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

struct Job {
  Layer *layer;
  const Slot *slots; // the result's, then those of the layer's other tensors
  const i64 *words;
  float *partials;         // of moments or sums, for each task
  i64 counts[AXES], total; // of tasks, along each axis and in all

  bool reduces() const { return layer->kind == MOMENTS || layer->kind == SUMS; }

  void find(View *tensors) const {
    for (const Slot *slot = slots; slot < slots + layer->tensors; slot++, tensors++) {
      tensors->data = (float *)(words[slot->word] + slot->offset);
      for (int a = 0; a < AXES; a++)
        tensors->step[a] =
            slot->step[a] * (slot->dim[a] < 0 ? 1 : words[slot->word + 1 + slot->dim[a]]);
    }
  }

  // The box of a task, and its first panel. Tasks that follow each other share their weights, or
  // for Winograd their transformed input.
  i64 place(i64 index, Box &box) const {
    const Axis parted = (Axis)layer->parted, one = parted == H ? W : H, other = parted == D ? W : D;
    const Axis fastest_first[2][AXES] = {{one, other, C, parted, N}, {C, one, other, parted, N}};
    i64 first = 0;
    box.at[C] = 0, box.size[C] = layer->size[C];
    for (Axis a : fastest_first[layer->kind == WINOGRAD]) {
      const i64 number = index % counts[a];
      index /= counts[a];
      if (a == C) {
        first = number * layer->task_panels;
      } else {
        box.at[a] = number * layer->box[a];
        box.size[a] = least(layer->box[a], layer->size[a] - box.at[a]);
      }
    }
    return first;
  }

  // `last` is the box of the thread's last task here, and `end` that of the share with `index`.
  void run(Task task, Box &last, i64 index, i64 end) const {
    task.first = place(index, task.box);
    task.last = least(task.first + layer->task_panels, layer->panel_count);
    task.repeats = layer->type == FLOAT32 && !memcmp(&task.box, &last, sizeof last);
    last = task.box;
    if (layer->kind <= WINOGRAD && index + 1 < end) task.next_first = place(index + 1, task.next);
    if (reduces())
      partial_moments(task, partials + index * partial_floats(*layer));
    else if (layer->type == FLOAT32)
      perform(task);
    else
      perform_in_scratch(task, perform);
  }

  // After the last task of a job that reduces.
  void merge() const {
    View tensors[layer->tensors];
    find(tensors);
    merge_moments(*layer, partials, total / layer->size[N], tensors[0]);
  }
};

static Job job_of(Layer *layer, const Slot *slots, const i64 *words) {
  Job job = {layer, slots, words, nullptr, {}, 0};
  job.total = job.counts[C] = (layer->panel_count + layer->task_panels - 1) / layer->task_panels;
  for (int a = 0; a < C; a++)
    job.total *= job.counts[a] = (layer->size[a] + layer->box[a] - 1) / layer->box[a];
  return job;
}
