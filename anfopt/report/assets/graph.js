// The graph's overview, filters, tree and details. Only the rows in view are in the page.

if (byId("graph")) {
  const [ROW, LANE, OVERSCAN, FIRST_ROWS, MAX_LINKS] = [28, 8, 4, 60, 40];
  const OUTCOMES = new Map([
    ["refused", ["refused", "bad"]],
    ["streamed", ["streamed", "good"]],
    ["split", ["split", "accent"]],
    ["fused", ["fused", "accent"]],
    ["whole", ["left whole", "unsure"]],
    ["merged", ["merged", "muted"]],
    ["removed", ["removed", "muted"]],
    ["unplanned", ["no plan", "muted"]],
    ["input", ["input", "muted"]],
  ]);
  const { nodes } = report;
  const items = treeOf(nodes);
  const leaves = items.filter((item) => item.node);
  const devices = [...new Set(nodes.flatMap((node) => node.devices))].sort();
  const texts = nodes.map((n) => `${n.name} ${n.type} ${n.output} ${n.reason}`.toLowerCase());
  const users = nodes.map(() => []);
  nodes.forEach((node, index) => node.inputs.forEach((input) => users[input].push(index)));
  const mostBytes = largest(nodes.map((node) => node.bytes)) || 1;
  const tree = byId("tree");
  const filters = ["search", "by-outcome", "by-region", "by-device"].map(byId);
  let matches, rows, edges, selected, gutter, pointAt;

  const deviceColour = (device) => nthColour(5 + devices.indexOf(device));
  const regionChip = (region) => chip(`${region + 1}`, nthColour(region));
  const deviceChip = (device) => chip(device, deviceColour(device));
  const pill = (outcome, count = "") => {
    const [text, colour] = OUTCOMES.get(outcome);
    return html("span", { class: "pill", style: tone(colour) }, `${count} ${text}`.trim());
  };
  const pills = ({ outcomes, count }) =>
    [...OUTCOMES.keys()]
      .filter((outcome) => outcomes.has(outcome))
      .map((outcome) => pill(outcome, count > 1 ? grouped(outcomes.get(outcome)) : ""));
  const few = (list, most, show) =>
    list.length <= most
      ? list.map(show)
      : [...list.slice(0, Math.max(1, most - 1)).map(show), ` +${list.length - Math.max(1, most - 1)}`];

  function drawOverview(width) {
    const LEFT = 70;
    const x = (index) => LEFT + ((width - LEFT) * index) / nodes.length;
    const bands = [
      ["Region", (node) => node.regions.slice(-4).map(nthColour)],
      ["Barrier", (node) => (node.barrier ? ["barrier"] : [])],
      ["Device", (node) => node.devices.slice(0, 4).map(deviceColour)],
      ["Outcome", (node) => [OUTCOMES.get(node.outcome)[1]]],
    ].filter(([, colours]) => nodes.some((node) => colours(node).length));
    const parts = bands.flatMap(([name, coloursOf], band) => {
      const top = 3 + 20 * band;
      const colours = nodes.map(coloursOf);
      const paths = new Map([["wash", `M${LEFT},${top}H${width}v16H${LEFT}Z`]]);
      for (let start = 0, end = 1; start < nodes.length; start = end++) {
        while (end < nodes.length && `${colours[end]}` === `${colours[start]}`) end++;
        const [span, height] = [Math.max(1, x(end) - x(start)), 16 / colours[start].length];
        colours[start].forEach((colour, i) => {
          const box = `M${x(start).toFixed(1)},${top + i * height}h${span.toFixed(1)}v${height}H${x(start).toFixed(1)}Z`;
          paths.set(colour, (paths.get(colour) ?? "") + box);
        });
      }
      const last = (colour) => Number(colour === "bad"); // refusals lie on top
      const drawn = [...paths].sort((a, b) => last(a[0]) - last(b[0]));
      const shapes = drawn.map(([colour, d]) => svg("path", { class: "solid", style: tone(colour), d }));
      return [label(name, LEFT - 8, top + 12, "end"), ...shapes];
    });
    const height = 20 * bands.length + 2;
    const frame = svg("rect", { class: "mark", y: 1, height: height - 2, fill: "none", "stroke-width": 1.5 });
    pointAt = ({ first, last }) =>
      filled(frame, { x: x(first), width: Math.max(2, x(last + 1) - x(first) - 1) }, []);
    const click = (event) => {
      const share = (event.clientX - event.currentTarget.getBoundingClientRect().x - LEFT) / (width - LEFT);
      if (share >= 0) reveal(Math.min(nodes.length - 1, Math.floor(share * nodes.length)));
    };
    const all = summaryOf({ first: 0, last: nodes.length - 1 }, nodes);
    const spoken = { role: "img", "aria-label": "All nodes from left to right" };
    byId("overview").replaceChildren(
      svg("svg", { width, height, click, ...spoken }, parts, frame),
      html("div", { class: "legend" }, pills(all), devices.map(deviceChip)),
    );
    if (selected) pointAt(selected);
  }

  function rowElement(item, index) {
    const summary = summaryOf(item, nodes);
    const { node } = item;
    const barriers = summary.barriers && (node ? " ◆ barrier" : ` ◆ ${summary.barriers}`);
    const attributes = {
      id: item.id,
      class: "row",
      role: "treeitem",
      style: `top: ${index * ROW}px`,
      "aria-level": item.depth + 1,
      "aria-selected": item === selected,
      "aria-expanded": node ? undefined : item.open,
      click: () => (node ? select(item) : setOpen(item, !item.open)),
    };
    const name = { class: "name", title: item.name, style: `padding-left: ${14 * item.depth}px` };
    const bar = { class: "right bar", style: `--share: ${(100 * summary.bytes) / mostBytes}%` };
    const facts = () => [
      html("span", bar, summary.bytes && bytes(summary.bytes)),
      html("span", {}, few(summary.regions, 4, regionChip)),
      html("span", {}, few(summary.devices, 1, deviceChip)),
      html("span", {}, pills(summary)[0], html("b", { class: "barrier" }, barriers)),
    ];
    return html(
      "div",
      attributes,
      html("span", name, item.label),
      html("span", { class: node ? "" : "muted" }, node?.type ?? plural(summary.count, "node")),
      !item.open && facts(),
    );
  }

  /** The edges and the dots of the rows `first` to `end`. */
  function gutterElement(first, end) {
    const spine = gutter - 12;
    const y = (row) => (clamp(row, first - 2, end + 2) - first + 0.5) * ROW;
    const here = rows.indexOf(selected);
    const curves = edges
      .filter(({ from, to }) => from < end && to >= first)
      .map(({ from, to, lane }) => {
        const side = spine - 4 - lane * LANE;
        const around = `Q${side},${y(from)} ${side},${y(from) + 12}V${y(to) - 12}Q${side},${y(to)} ${spine},${y(to)}`;
        const d = `M${spine},${y(from)}${lane ? around : `V${y(to)}`}`;
        return svg("path", { class: from === here || to === here ? "near" : "", d });
      });
    const dots = rows.slice(first, end).map((item, i) => {
      if (item.open) return null;
      const { regions, barriers } = summaryOf(item, nodes);
      const barrier = item.node && barriers;
      const colour = barrier ? "barrier" : regions.length ? nthColour(regions.at(-1)) : "edge";
      const transform = `translate(${spine} ${y(first + i)}) rotate(${barrier ? 45 : 0})`;
      const shape = { x: -5, y: -5, width: 10, height: 10, rx: item.node && !barrier ? 5 : 1.5 };
      return svg("rect", { class: "solid", style: tone(colour), transform, ...shape });
    });
    const box = { width: gutter, height: (end - first) * ROW, style: `top: ${first * ROW}px` };
    return svg("svg", { ...box, "aria-hidden": true }, curves, dots);
  }

  function drawRows() {
    const height = rows.length * ROW;
    const top = clamp(tree.scrollTop, 0, height - tree.clientHeight);
    const first = Math.max(0, Math.floor(top / ROW) - OVERSCAN);
    const end = Math.min(rows.length, Math.ceil((top + tree.clientHeight) / ROW) + OVERSCAN);
    const shown = rows.slice(first, end).map((item, i) => rowElement(item, first + i));
    const content = rows.length
      ? html("div", { role: "none", style: `height: ${height}px` }, shown, gutterElement(first, end))
      : html("p", { class: "empty" }, "No node matches.");
    tree.replaceChildren(content);
    tree.setAttribute("aria-activedescendant", selected?.id ?? "");
  }

  function drawDetails(item) {
    const { node } = item;
    const summary = summaryOf(item, nodes);
    const part = (title, content) => (content.length ? [html("h4", {}, title), ...content] : []);
    const text = (...children) => html("p", {}, ...children);
    const link = (index) =>
      html("button", { type: "button", class: "name link", click: () => reveal(index) }, nodes[index].name);
    const region = (index) =>
      text(regionChip(index), " ", html("span", { class: "small" }, report.regions[index].detail));
    const said = (node?.decisions ?? []).map((index) => report.decisions[index]);
    const size = summary.bytes ? bytes(summary.bytes) : "size unknown";
    const work = figures.work[`${item.first}-${item.last}`];
    const barrier = summary.barriers && `◆ ${node ? "barrier" : plural(summary.barriers, "barrier")}`;
    const content = [
      html("h3", { class: "name" }, item.name),
      text(pills(summary).flatMap((each) => [each, " "]), html("b", { class: "barrier" }, barrier)),
      node ? node.reason && text(node.reason) : text(`A module of ${plural(summary.count, "node")}.`),
      node && node.name === report.failure?.node && text("It sets the smallest budget that would do."),
      ...part(node?.type ?? "Largest output", [text(node ? `${node.output}, ${size}` : size)]),
      ...part("Work", work ? [text(work)] : []),
      ...part("Devices", summary.devices.length ? [text(summary.devices.map(deviceChip))] : []),
      ...part("Regions", few(summary.regions, MAX_LINKS, region)),
      ...part("What the passes said", said.map((d) => text(`${d.pass_name}: ${d.outcome}: ${d.detail}`))),
      ...part("Reads", node ? few(node.inputs, MAX_LINKS, link) : []),
      ...part("Read by", node ? few(users[item.first], MAX_LINKS, link) : []),
    ];
    byId("details").replaceChildren(...content.filter(Boolean));
  }

  function select(item) {
    selected = item;
    if (item) {
      const top = rows.indexOf(item) * ROW;
      drawRows(); // the tree needs its new height before it can scroll
      tree.scrollTop = clamp(tree.scrollTop, top + ROW - tree.clientHeight, top);
      drawDetails(item);
      pointAt(item);
    } else byId("details").replaceChildren();
    drawRows();
  }

  /** Lays the rows out again, and selects `item` or else the nearest row above it in the tree. */
  function layOut(item) {
    rows = rowsOf(items, matches);
    edges = edgesOf(rows, nodes);
    gutter = 30 + LANE * largest(edges.map((edge) => edge.lane));
    tree.parentElement.style.setProperty("--gutter", `${gutter}px`);
    while (item && !rows.includes(item)) item = item.parent;
    select(item ?? rows[0]);
  }

  function setOpen(item, open) {
    item.open = open;
    layOut(item);
  }

  function openTo(depth) {
    for (const item of items) item.open = !item.node && item.depth < depth;
  }

  /** Applies the filters. With none, unfolds as many levels as can be taken in at a glance. */
  function filter() {
    const [search, outcome, region, device] = filters.map((control) => control.value.trim());
    const words = search.toLowerCase().split(/\s+/);
    matches = nodes.map(
      (node, index) =>
        words.every((word) => texts[index].includes(word)) &&
        (!outcome || node.outcome === outcome || (outcome === "barrier" && node.barrier)) &&
        (!region || node.regions.includes(Number(region))) &&
        (!device || node.devices.includes(devices[device])),
    );
    const active = search || outcome || region || device;
    if (region) byId("by-region").hidden = false;
    const tooMany = (depth) => items.filter((item) => item.depth <= depth).length > FIRST_ROWS;
    const depths = [...new Set(items.map((item) => item.depth))].sort((a, b) => a - b);
    openTo(active ? Infinity : (depths.findLast((depth) => !tooMany(depth)) ?? 0));
    const count = matches.filter(Boolean).length;
    byId("count").textContent = `${active ? `${grouped(count)} of ` : ""}${plural(nodes.length, "node")}`;
    tree.scrollTop = 0;
    layOut(active ? leaves[matches.indexOf(true)] : selected);
  }

  function reset() {
    for (const control of filters) control.value = "";
  }

  function unfoldTo(item) {
    for (let above = item.parent; above; above = above.parent) above.open = true;
    layOut(item);
  }

  function reveal(index) {
    if (!matches[index]) {
      reset();
      filter();
    }
    unfoldTo(leaves[index]);
    tree.focus({ preventScroll: true });
  }

  /** Shows the controls and as many rows as fit below them. */
  function bringIntoView() {
    byId("finder").scrollIntoView({ block: byId("finder").offsetHeight > innerHeight ? "start" : "nearest" });
  }

  function onKey(event) {
    if (!selected || event.altKey || event.ctrlKey || event.metaKey) return;
    const here = rows.indexOf(selected);
    const page = Math.floor(tree.clientHeight / ROW) - 1;
    const go = (index) => () => select(rows[clamp(index, 0, rows.length - 1)]);
    const toggle = () => selected.node || setOpen(selected, !selected.open);
    const action = {
      ArrowDown: go(here + 1),
      ArrowUp: go(here - 1),
      PageDown: go(here + page),
      PageUp: go(here - page),
      Home: go(0),
      End: go(rows.length),
      ArrowRight: selected.open ? go(here + 1) : toggle,
      ArrowLeft: selected.open ? toggle : () => select(selected.parent ?? selected),
      Enter: toggle,
      " ": toggle,
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }

  function offer(id, all, choices) {
    const options = [["", all], ...choices].map(([value, text]) => html("option", { value }, text));
    filled(byId(id), { hidden: choices.length < 2 ? "" : undefined }, options);
  }

  const { outcomes, barriers } = summaryOf({ first: 0, last: nodes.length - 1 }, nodes);
  offer("by-outcome", "Any outcome", [
    ...[...outcomes].map(([key, count]) => [key, `${OUTCOMES.get(key)[0]} (${grouped(count)})`]),
    ...(barriers ? [["barrier", `barrier (${grouped(barriers)})`]] : []),
  ]);
  offer("by-region", "Any region", report.regions.map((_, index) => [index, `Region ${index + 1}`]));
  offer("by-device", "Any device", devices.map((device, index) => [index, device]));
  for (const control of filters) {
    control.addEventListener("input", filter);
    control.addEventListener("input", bringIntoView);
  }
  addEventListener("layer", ({ detail }) => {
    reveal(nodes.findIndex((node) => node.name === detail));
    tree.scrollTop = rows.indexOf(selected) * ROW - tree.clientHeight / 2;
    bringIntoView();
  });
  for (const button of document.querySelectorAll("[data-layer]")) {
    button.addEventListener("click", () => showLayer(button.textContent));
  }
  for (const [id, depth] of [["unfold", Infinity], ["fold", 0]]) {
    byId(id).addEventListener("click", () => {
      openTo(depth);
      layOut(selected);
    });
  }
  for (const button of document.querySelectorAll("[data-region]")) {
    const click = () => {
      reset();
      byId("by-region").value = button.dataset.region;
      filter();
      bringIntoView();
      tree.focus({ preventScroll: true });
    };
    filled(button, { style: tone(nthColour(Number(button.dataset.region))), click }, []);
  }
  filled(tree, { scroll: drawRows, keydown: onKey }, []);
  byId("search").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== "ArrowDown") return;
    event.preventDefault();
    tree.focus();
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search") || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    byId("search").select();
    byId("search").focus({ preventScroll: true });
    bringIntoView();
  });

  whenResized(byId("overview"), drawOverview);
  addEventListener("resize", drawRows);
  filter();
  whenRestored(() => filters.some((control) => control.value) && filter());
  const culprit = nodes.findIndex((node) => node.name === report.failure?.node);
  if (culprit >= 0) unfoldTo(leaves[culprit]);
}
