// Pictures of where the outputs differ. Colours are the same in both themes.

{
  const DECADES = 4; // of error on each side of the tolerance
  const WITHIN = [[11, 17, 38], [26, 58, 110], [48, 128, 160]];
  const OVER = [[240, 60, 50], [255, 160, 40], [255, 248, 190]];
  const [LEFT, TOP, TICK, PROFILE] = [56, 22, 7, 64];

  const errorAt = (level) => (level === 255 ? Infinity : level && 10 ** ((level - 200) / 10));
  const shown = (error) => figures.errors.find(([value]) => value === error)[1];

  /** From -1 to 1, and over 0 just where the error is over the tolerance. */
  const severity = (error, tolerance) =>
    error ? clamp(Math.log10(error / tolerance) / DECADES - 1e-9, -1, 1) : -1;

  function colourOf(value) {
    const [stops, at] = value > 0 ? [OVER, 2 * value] : [WITHIN, 2 * (1 + value)];
    const i = Math.min(1, Math.floor(at));
    return stops[i].map((part, k) => part + (stops[i + 1][k] - part) * (at - i));
  }

  function image(values, columns, box) {
    const canvas = html("canvas", { width: columns, height: values.length / columns });
    const pixels = new ImageData(canvas.width, canvas.height);
    const colours = new Map([...new Set(values)].map((value) => [value, [...colourOf(value), 255]]));
    values.forEach((value, i) => pixels.data.set(colours.get(value), 4 * i));
    canvas.getContext("2d").putImageData(pixels, 0, 0);
    return svg("image", { href: canvas.toDataURL(), preserveAspectRatio: "none", ...box });
  }

  function axisName(axis, shape) {
    const named = shape.length > 3 && axis > 1 && shape.at(-1) > 4;
    const letter = named && "WHD"[shape.length - 1 - axis];
    return letter ? `${letter} (axis ${axis})` : `axis ${axis}`;
  }

  /** The largest error at each place along one side, against the tolerance. */
  function profile(values, length, depth, transform) {
    const at = (value) => ((depth * (value + 1)) / 2).toFixed(1);
    const steps = values.map((value, i) => `V${at(value)}H${((i + 1) * length) / values.length}`);
    const colour = values.some((value) => value > 0) ? "bad" : "accent";
    return svg(
      "g",
      { transform, style: tone(colour) },
      svg("path", { class: "area", d: `M0,0${steps.join("")}V0Z` }),
      svg("path", { class: "trace", style: "stroke-width: 1", d: `M0,${at(values[0])}${steps.join("")}` }),
      line("limit", 0, depth / 2, length, depth / 2, tone("muted")),
    );
  }

  function picture(view, output, borders, side) {
    const { shape, tolerance } = output;
    const byLevel = Array.from({ length: 256 }, (_, level) => severity(errorAt(level), tolerance));
    const values = Array.from(atob(view.levels), (level) => byLevel[level.charCodeAt(0)]);
    const flat = view.axes.length === 1;
    const [across, down] = [view.axes.at(-1), view.axes[0]];
    const [columns, rows] = [view.size.at(-1), flat ? 1 : view.size[0]];
    const longest = Math.max(shape[across], shape[down]);
    const fitted = (axis, cells) => Math.max(cells, 120, Math.round((side * shape[axis]) / longest));
    const [width, height] = flat ? [1024, 28] : [fitted(across, columns), fitted(down, rows)];
    const [right, bottom, depth] = [LEFT + width, TOP + height, flat ? 2 * PROFILE : PROFILE];
    const x = (index) => LEFT + (width * index) / (columns * view.cell.at(-1));
    const y = (index) => TOP + (height * index) / (rows * view.cell[0]);

    const [byColumn, byRow] = [Array(columns).fill(-1), Array(rows).fill(-1)];
    values.forEach((value, i) => {
      const [row, column] = [Math.floor(i / columns), i % columns];
      byColumn[column] = Math.max(byColumn[column], value);
      byRow[row] = Math.max(byRow[row], value);
    });
    const ticks = (borders[across] ?? []).map((at) => `M${x(at)},${bottom + 1}v${TICK}`);
    const parts = [
      image(values, columns, { x: LEFT, y: TOP, width, height }),
      label("0", LEFT, TOP - 6),
      label(axisName(across, shape), LEFT + width / 2, TOP - 6, "middle"),
      label(grouped(shape[across]), right, TOP - 6, "end"),
      profile(byColumn, width, depth, `matrix(1 0 0 -1 ${LEFT} ${bottom + TICK + 5 + depth})`),
      label(shown(tolerance), LEFT - 6, bottom + TICK + 9 + depth / 2, "end"),
    ];
    if (!flat) {
      ticks.push(...(borders[down] ?? []).map((at) => `M${right + 1},${y(at)}h${TICK}`));
      const upright = { transform: `translate(${LEFT - 8} ${TOP + height / 2}) rotate(-90)` };
      parts.push(
        label("0", LEFT - 6, TOP + 10, "end"),
        label(axisName(down, shape), 0, 0, "middle", upright),
        label(grouped(shape[down]), LEFT - 6, bottom, "end"),
        profile(byRow, height, depth, `matrix(0 1 1 0 ${right + TICK + 5} ${TOP})`),
      );
    }
    parts.push(svg("path", { class: "mark", d: ticks.join("") }));
    const size = { width: right + (flat ? 4 : TICK + 8 + depth), height: bottom + TICK + 10 + depth };
    const names = view.axes.map((axis) => axisName(axis, shape)).join(" and ");
    const spoken = { role: "img", "aria-label": `The error of ${output.name} along ${names}` };
    return svg("svg", { class: "view", ...size, viewBox: `0 0 ${size.width} ${size.height}`, ...spoken }, parts);
  }

  function scale(tolerance) {
    const [width, count] = [300, 60];
    const values = Array.from({ length: count }, (_, i) => (2 * (i + 0.5)) / count - 1);
    return svg(
      "svg",
      { width: LEFT + width, height: 34, viewBox: `0 0 ${LEFT + width} 34`, "aria-hidden": true },
      image(values, count, { x: LEFT, y: 4, width, height: 10 }),
      label(tolerance ? `÷ ${grouped(10 ** DECADES)}` : "equal", LEFT, 29),
      tolerance && label(`tolerance ${shown(tolerance)}`, LEFT + width / 2, 29, "middle"),
      label(tolerance ? `× ${grouped(10 ** DECADES)}` : "different", LEFT + width, 29, "end"),
    );
  }

  function finding({ worst, error, shape, ok }, borders) {
    if (!worst) return "Every element is exactly equal.";
    const where = `The largest error, ${shown(error)}, is at [${worst.join(", ")}]`;
    const near = borders
      .flatMap((list, axis) => list.map((at) => ({ axis, at, gap: Math.abs(worst[axis] + 0.5 - at) })))
      .reduce((a, b) => (a && a.gap <= b.gap ? a : b), null);
    if (ok || !near) return `${where}.`;
    const distance = near.gap < 1 ? "right at" : `${plural(Math.floor(near.gap), "element")} from`;
    return `${where}: ${distance} the border at ${grouped(near.at)} along ${axisName(near.axis, shape)}.`;
  }

  function figure(output) {
    const borders = report.outputs.find((each) => each.name === output.name)?.borders ?? [];
    const marked = output.views.some((view) => view.axes.some((axis) => borders[axis]?.length));
    const volume = output.views.length > 1;
    const help = [
      volume && "The volume is seen along each of its axes.",
      "Each point has the largest error of all the elements behind it, and the curves the largest along each line.",
      marked && "Tick marks show where the result's pieces meet.",
    ];
    return html(
      "figure",
      {},
      html(
        "figcaption",
        {},
        html("b", { class: "name" }, output.name),
        html("span", { class: "small" }, ` ${output.shape.join("×")} `),
        html("p", {}, finding(output, borders)),
      ),
      html("div", { class: "views" }, output.views.map((v) => picture(v, output, borders, volume ? 240 : 400))),
      scale(output.tolerance),
      html("p", { class: "small" }, help.filter(Boolean).join(" ")),
    );
  }

  for (const card of document.querySelectorAll("[data-check]")) {
    const { outputs } = report.checks[card.dataset.check];
    card.append(...outputs.filter((output) => output.views.length).map(figure));
  }
  const narrow = ({ views }) => views.length < 2 && views.every((view) => view.axes.length === 2);
  const paired = report.checks.length === 2 && report.checks.every((c) => c.outputs.every(narrow));
  byId("verification").classList.toggle("paired", paired);
}
