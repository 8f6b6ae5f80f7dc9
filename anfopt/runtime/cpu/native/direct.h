// Any convolution as a product of pixels' windows, read in place, and panels of weights.
// Weights are laid out as [panel][tap][input channel][channel of the panel]. A panel may be
// folded: see product.h.
#pragma once
#include "epilogue.h"
#include "product.h"
#include "spans.h"
#include "windows.h"

// How far a panel writes from the first pixel of a block, in a result with these steps.
INLINE i64 phase_of(const Panel &panel, const i64 *step) {
  return panel.phase[D] * step[D] + panel.phase[H] * step[H] + panel.phase[W] * step[W];
}

// The panels from `first` up to `last`, on all pixels of a task. Meanwhile `coming` weights are
// asked for, or if there are none, the newest input of later pixels.
struct Sweep {
  Spans spans;
  Windows windows;
  View added, result;
  const float *weights;
  const i64 *phase_step;
  i64 first, last;
  Foresight coming;
};

template <int FOLD, int VECTORS, int PIXELS>
INLINE void multiply_windows(vec (&sums)[VECTORS][PIXELS], const float *const (&pixels)[PIXELS],
                             const Layer &layer, const Windows &windows, const Panel &panel,
                             const float *&weights, Foresight &ahead) {
  const Run *run = windows.runs, *end = run + windows.count;
  if (FOLD == 1 && windows.scattered) {
    for (const i64 start = panel.input * windows.view.step[C]; run < end; run++)
      multiply_row<1>(sums, pixels, start + run->start, weights);
    return;
  }
  for (; run < end; run++) {
    // A tap that the panel lacks is left out: as a weight of zero, it would spread a NaN.
    i64 skip = 0;
    if (const i64 missing = run->leads & (panel.lacks | ONLY_PADDING)) {
      skip = missing == 1 << W ? layer.depth : windows.length;
      weights += skip * VECTORS * LANES / FOLD;
    }
    multiply<FOLD>(sums, pixels, panel.input + run->start + skip, windows.length - skip, weights,
                   ahead);
  }
}

template <int VECTORS, int FOLD, int PIXELS = pixels_for(VECTORS)>
NOINLINE void sweep_panels(const Layer &layer, const Sweep &sweep) {
  const int MADE = made_of(VECTORS, FOLD), WIDTH = VECTORS * LANES / FOLD;
  const int APART = WIDTH < 16 ? 16 / WIDTH : 1; // pixels that may share a cache line
  const Windows &windows = sweep.windows;
  const i64 floats = windows.count * windows.length, panels = sweep.last - sweep.first;
  Foresight ahead = sweep.coming;
  for (const Span &span : sweep.spans) {
    const Block &block = *span.block;
    const float *input = windows.view.data + span.start.input;
    const float *added = sweep.added.data ? sweep.added.data + span.start.added : nullptr;
    float *result = sweep.result.data + span.start.result;
    const i64 newest = block.input[0] + windows.runs[windows.count - 1].start + 2 * span.step.input;
    if (!sweep.coming.at) ahead = over(input, span.step.input, panels * floats / FOLD);
    const i64 lead = WIDTH * panels < 64 ? 4 : 1; // blocks: a block's own lines would come too late
    for (i64 left = span.count; left; left--) {
      if (!sweep.coming.at) ahead.at = (const char *)(input + newest);
      const float *pixels[PIXELS], *weights = sweep.weights + sweep.first * WIDTH * floats;
      UNROLLED for (int p = 0; p < PIXELS; p++) pixels[p] = input + block.input[p];
      for (i64 i = sweep.first; i < sweep.last; i++) {
        const Panel &panel = layer.panels[i];
        const i64 at = panel.channel + (sweep.phase_step ? phase_of(panel, sweep.phase_step) : 0);
        Outlet to = {i * WIDTH,   panel.count, added ? added + at : added,
                     block.added, result + at, block.result};
        const i64 added_lead = lead * span.step.added, result_lead = lead * span.step.result;
        if (floats < 256) {
          foresee_outlet<PIXELS, APART, WIDTH>(to, added_lead, result_lead);
        } else { // so many weights would push those lines out of the first cache again
          foresee_outlet<PIXELS, APART, WIDTH, SECOND_CACHE>(to, added_lead, result_lead);
          foresee_outlet<PIXELS, APART, WIDTH>(to, 0, 0);
        }
        vec sums[VECTORS][PIXELS];
        UNROLLED for (int v = 0; v < VECTORS; v++) {
          const vec bias = FOLD > 1 ? (vec){} : load(layer.bias + to.lane + v * LANES);
          UNROLLED for (vec &sum : sums[v]) sum = bias;
        }
        multiply_windows<FOLD>(sums, pixels, layer, windows, panel, weights, ahead);
        unfold<FOLD>(sums);
        UNROLLED for (int v = 0; v < MADE; v++, to.advance()) {
          if (FOLD > 1)
            UNROLLED for (vec &sum : sums[v]) sum += load(layer.bias + to.lane);
          if (!v || to.count > 0) finish(sums[v], layer, to);
        }
      }
      input += span.step.input, added += span.step.added, result += span.step.result;
    }
  }
}

// Makes the flagged pixels of the task's box, of which there is at least one.
static void convolve(Task &task, const View &added, const float *weights, const bool *flags) {
  const Layer &layer = task.layer;
  const Windows windows = locate_windows(task);
  const View result = locate_result(task);
  const Spans spans =
      list_spans(task, flags, windows.view, added, result, pixels_for(layer.vectors));
  const auto run =
      for_panels(layer, [](auto panel) { return sweep_panels<panel.VECTORS, panel.FOLD>; });
  const i64 steps = windows.count * windows.length / layer.fold;
  const i64 panel_floats = steps * layer.vectors * LANES;
  for (i64 first = task.first; first < task.last; first += layer.cached_panels) {
    // Other panels may lie far away, so they are fetched evenly over the time of these.
    const i64 last = least(first + layer.cached_panels, task.last);
    const i64 next = last < task.last ? last : task.next.size[W] ? task.next_first : first;
    const i64 count =
        least(least(layer.cached_panels, layer.task_panels), layer.panel_count - next);
    const Foresight coming = next == first
                                 ? Foresight{}
                                 : over(weights + next * panel_floats, count * panel_floats,
                                        (last - first) * spans.blocks * steps);
    run(layer, {spans, windows, added, result, weights,
                is_spread(layer) ? task.tensors[0].step : nullptr, first, last, coming});
  }
}

static void direct(Task &task) {
  convolve(task, locate_residual(task), task.layer.weights, nullptr);
}
