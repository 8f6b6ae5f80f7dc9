// The chart of memory over time: one for each device.

if (byId("charts")) {
  const [LEFT, RIGHT, TOP, HEIGHT] = [70, 12, 22, 250];
  const WORK_SHARE = 0.85; // of the width; the rest is shared equally, so that every step shows
  const FINEST = 3; // pixels
  const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
  const onnx = report.runtime === "onnxruntime";
  const plain = onnx ? "under ONNX Runtime" : "under plain torch";
  const runtimes = { plain, tuned: "on the tuned runtime" };
  const [usual, other] = report.runtime === "torch" ? ["tuned", "plain"] : ["plain", "tuned"];

  const series = [usual, other].flatMap((runtime) =>
    [["Source", report.before, "source"], ["Result", report.after, "accent"]].flatMap(([who, summary, colour]) => {
      const steps = summary?.[`timeline_${runtime}`] ?? [];
      const [name, dashed] = [`${who} ${runtimes[runtime]}`, runtime === other];
      const box = html("input", { type: "checkbox", name, checked: dashed ? undefined : "", change: draw });
      return steps.length ? [{ name, colour, dashed, box, steps: placed(steps) }] : [];
    }),
  );
  const devices = [...new Set(series.flatMap((each) => each.steps.map((step) => step.device)))];
  const limits = [
    [`Budget: ${bytes(report.budget)}`, report.budget, "bad"],
    [`Smallest budget: ${figures.smallest?.text}`, figures.smallest?.size, "unsure"],
  ].filter(([, size]) => size);
  let width = 0;
  let cursor = null;

  /** The steps, each with where it starts and ends as a fraction of the call. */
  function placed(steps) {
    const total = steps.reduce((sum, step) => sum + step.flops, 0);
    const equal = (total ? 1 - WORK_SHARE : 1) / steps.length;
    let end = 0;
    return steps.map((step) => {
      const start = end;
      end += equal + (total && (WORK_SHARE * step.flops) / total);
      return { ...step, start, end };
    });
  }

  const shown = () => series.filter((each) => each.box.checked);
  const x = (fraction) => LEFT + fraction * (width - LEFT - RIGHT);
  const fullest = (steps) => steps.reduce((a, b) => (b.memory > a.memory ? b : a));

  /** Steps too narrow to tell apart become one, at the height of the highest. */
  function coarse(steps) {
    if (steps.length * FINEST <= width) return steps;
    const merged = [];
    for (const { start, end, memory } of steps) {
      const last = merged.at(-1);
      if (last && x(end) - x(last.start) <= 2 * FINEST) {
        Object.assign(last, { end, memory: Math.max(last.memory, memory) });
      } else merged.push({ start, end, memory });
    }
    return merged;
  }

  function outline(steps, y, closed) {
    return steps
      .map((step, i) => {
        const [left, top] = [x(step.start).toFixed(1), y(step.memory).toFixed(1)];
        const opens = steps[i - 1]?.end !== step.start;
        const closes = closed && steps[i + 1]?.start !== step.end;
        const begin = !opens ? "" : `M${left},${closed ? y(0) : top}`;
        return `${begin}V${top}H${x(step.end).toFixed(1)}${closes ? `V${y(0)}Z` : ""}`;
      })
      .join("");
  }

  function chart(device) {
    const lines = shown()
      .map((each) => ({ ...each, steps: each.steps.filter((step) => step.device === device) }))
      .filter((each) => each.steps.length);
    const peaks = lines.map((each) => fullest(each.steps));
    const most = Math.max(4, ...peaks.map((step) => step.memory), ...limits.map((l) => l[1]));
    const y = (size) => TOP + HEIGHT * (1 - size / most);
    const parts = [];
    const power = Math.max(0, Math.ceil(Math.log2(most / 6))); // whole units, so nothing is rounded
    const unit = Math.min(UNITS.length - 1, Math.floor(power / 10));
    for (let size = 0; size <= most; size += 2 ** power) {
      parts.push(line("grid", x(0), y(size), x(1), y(size)));
      parts.push(label(`${size / 1024 ** unit} ${UNITS[unit]}`, LEFT - 8, y(size) + 4, "end"));
    }
    for (const { steps, colour, dashed } of lines) {
      const path = (kind, closed) =>
        svg("path", { class: kind, style: tone(colour), d: outline(coarse(steps), y, closed) });
      if (!dashed) parts.push(path("area", true));
      parts.push(path(dashed ? "trace dashed" : "trace", false));
    }
    for (const [, size, colour] of limits) {
      parts.push(line("limit", x(0), y(size), x(1), y(size), tone(colour)));
    }
    const tags = [
      ...limits.map(([text, size, colour]) => [text, size, colour, 0]),
      ...peaks.map((step, i) => [`Peak: ${bytes(step.memory)}`, step.memory, lines[i].colour, (step.start + step.end) / 2]),
    ];
    const taken = [];
    for (const [text, size, colour, at] of tags) {
      const half = 3.6 * text.length;
      const top = y(size) - 6;
      const inside = (centre) => clamp(centre, x(0) + half + 4, x(1) - half);
      const free = (c) => taken.every((t) => Math.abs(t.top - top) > 14 || Math.abs(t.c - c) > t.half + half);
      const c = [0, 110, -110, 220, -220, 330].map((by) => inside(x(at) + by)).find(free);
      if (c === undefined) continue; // the legend has the figure too
      taken.push({ c, top, half });
      parts.push(label(text, c, top, "middle", { class: "tag", style: tone(colour) }));
    }

    const result = lines.find((each) => each.colour === "accent");
    const regions = result?.steps.filter((step) => step.region !== null) ?? [];
    for (const { region, start, end } of regions) {
      const [left, span] = [x(start), Math.max(1, x(end) - x(start) - 1)];
      const box = { x: left, y: y(0) + 6, width: span, height: 16, rx: 3 };
      parts.push(svg("rect", { class: "solid", style: tone(nthColour(region)), ...box }));
      const number = label(`${region + 1}`, left + span / 2, y(0) + 18, "middle", { class: "on-colour" });
      parts.push(span > 14 && number);
    }
    parts.push(regions.length && label("Region", LEFT - 8, y(0) + 18, "end"));
    const base = y(0) + (regions.length ? 40 : 18);
    parts.push(label("start", x(0), base), label("end", x(1), base, "end"));
    parts.push(label(width > 520 ? "one call; a step is about as wide as its work" : "one call", x(0.5), base, "middle"));
    parts.push(line("mark cursor", -9, TOP, -9, y(0)));
    const summary = lines.map((each, i) => `${each.name} peaks at ${bytes(peaks[i].memory)}.`);
    const point = (event) =>
      inspect((event.clientX - event.currentTarget.getBoundingClientRect().x - LEFT) / (x(1) - LEFT));
    const attributes = {
      width,
      height: base + 6,
      role: "img",
      tabindex: 0,
      "aria-label": `Memory on ${device}. ${summary.join(" ")}`,
      pointermove: point,
      pointerdown: point,
      keydown: stepThrough,
    };
    return html("div", {}, devices.length > 1 && html("h3", {}, device), svg("svg", attributes, parts));
  }

  function stepThrough(event) {
    const stops = shown().flatMap((each) => each.steps.map((step) => (step.start + step.end) / 2));
    stops.sort((a, b) => a - b);
    const next = {
      ArrowRight: stops.find((stop) => stop > (cursor ?? -1)) ?? cursor,
      ArrowLeft: stops.findLast((stop) => stop < (cursor ?? 2)) ?? cursor,
      Home: stops[0],
      End: stops.at(-1),
    }[event.key];
    if (typeof next !== "number") return;
    event.preventDefault();
    inspect(next);
  }

  function inspect(fraction) {
    cursor = clamp(fraction, 0, 1);
    for (const mark of document.querySelectorAll(".cursor")) {
      filled(mark, { x1: x(cursor), x2: x(cursor) }, []);
    }
    read((steps) => steps.find((each) => each.end >= cursor) ?? steps.at(-1), ":");
  }

  /** Puts the step that `pick` takes from each line into words. */
  function read(pick, verb) {
    const readings = shown().map(({ name, colour, steps }) => {
      const { memory, held, device, region, layer, node } = pick(steps);
      const link = { type: "button", class: "name link", click: () => showLayer(layer) };
      return html(
        "p",
        { style: tone(colour) },
        html("b", {}, `${name}${verb} ${bytes(memory)}`),
        ` on ${device} at `,
        layer ? html("button", link, layer) : html("span", { class: "name" }, node),
        region !== null && ` in region ${region + 1}`,
        `, of which ${bytes(held)} are whole tensors`,
      );
    });
    byId("readout").replaceChildren(...readings);
  }

  function draw() {
    byId("charts").replaceChildren(...devices.map(chart));
    read(fullest, ", peak:");
  }

  for (const { name, colour, dashed, box, steps } of series) {
    const stroke = svg("svg", { width: 21, height: 10 }, line(dashed ? "trace dashed" : "trace", 0, 5, 21, 5));
    const peak = html("span", { class: "small" }, bytes(fullest(steps).memory));
    byId("series").append(html("label", { style: tone(colour) }, box, stroke, name, peak));
  }
  whenRestored(draw);
  whenResized(byId("charts"), (available) => {
    width = available;
    draw();
  });
}
