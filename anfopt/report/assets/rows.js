// The graph as rows: modules that fold, the nodes in them, and the edges between rows.

const MAX_LANES = 7;

/**
 * The items of the tree, parents first. Each covers the nodes `first` to `last`.
 * A module is a run of neighbours in one scope, so rows stay in execution order.
 */
function treeOf(nodes) {
  const root = { children: [], depth: -1, scope: [] };
  const open = [root];
  nodes.forEach((node, index) => {
    let shared = 0;
    while (shared < node.module.length && open[shared + 1]?.scope[shared] === node.module[shared]) {
      shared++;
    }
    open.length = shared + 1;
    for (let depth = shared; depth < node.module.length; depth++) {
      const module = { children: [], scope: node.module.slice(0, depth + 1), first: index };
      open.at(-1).children.push(module);
      open.push(module);
    }
    open.at(-1).children.push({ node, first: index, last: index });
    for (const module of open) module.last = index;
  });

  const items = [];
  const visit = (parent) => {
    for (let item of parent.children) {
      while (item.children?.length === 1) item = item.children[0]; // nothing to fold
      const name = item.node?.name ?? nodes[item.first].name;
      const separator = name.includes("/") ? "/" : ".";
      const parts = item.scope ?? name.split(separator).filter(Boolean);
      const numbered = /^\d/.test(parts[parent.scope.length]); // a bare number says little
      const text = parts.slice(Math.max(0, parent.scope.length - numbered)).join(separator);
      Object.assign(item, {
        id: `row-${items.length}`,
        parent: parent === root ? null : parent,
        depth: parent.depth + 1,
        name: item.node ? name : parts.join(separator),
        label: item.node && (parent === root || !text) ? name : text,
        open: false,
      });
      items.push(item);
      if (item.children) visit(item);
    }
  };
  visit(root);
  return items;
}

/** The items that hold a node that `matches`, and lie in no folded module. */
function rowsOf(items, matches) {
  const before = [0];
  matches.forEach((match, i) => before.push(before[i] + match));
  const rows = new Set();
  for (const item of items) {
    const reachable = !item.parent || (item.parent.open && rows.has(item.parent));
    if (reachable && before[item.last + 1] > before[item.first]) rows.add(item);
  }
  return [...rows];
}

/** The edges between rows. Lane 0 joins neighbours; all longer edges from a row share a lane. */
function edgesOf(rows, nodes) {
  const rowOf = new Map();
  const edges = new Map();
  const neighbours = new Map();
  let previous = null;
  rows.forEach((item, to) => {
    if (item.open) return;
    neighbours.set(to, previous);
    previous = to;
    for (let index = item.first; index <= item.last; index++) {
      rowOf.set(index, to);
      for (const input of nodes[index].inputs) {
        const from = rowOf.get(input) ?? to;
        if (from !== to) edges.set(`${from} ${to}`, { from, to, lane: 0 });
      }
    }
  });
  const long = [...edges.values()].filter(({ from, to }) => neighbours.get(to) !== from);
  const reach = new Map(long.map(({ from, to }) => [from, to]));
  const busyUntil = Array(MAX_LANES).fill(-1);
  const lanes = new Map();
  for (const from of [...reach.keys()].sort((a, b) => reach.get(a) - reach.get(b) || b - a)) {
    const free = busyUntil.findIndex((row) => row <= from);
    const lane = free < 0 ? MAX_LANES - 1 : free;
    busyUntil[lane] = reach.get(from);
    lanes.set(from, lane + 1);
  }
  for (const edge of long) edge.lane = lanes.get(edge.from);
  return [...edges.values()];
}

/** What a row's nodes have in common. */
function summaryOf(item, nodes) {
  if (!item.summary) {
    const members = nodes.slice(item.first, item.last + 1);
    const outcomes = new Map();
    for (const { outcome } of members) outcomes.set(outcome, (outcomes.get(outcome) ?? 0) + 1);
    item.summary = {
      count: members.length,
      bytes: largest(members.map((node) => node.bytes)),
      regions: [...new Set(members.flatMap((node) => node.regions))].sort((a, b) => a - b),
      devices: [...new Set(members.flatMap((node) => node.devices))],
      barriers: members.filter((node) => node.barrier).length,
      outcomes,
    };
  }
  return item.summary;
}
