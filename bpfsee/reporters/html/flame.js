// The flame graph. The page holds every stack, but the library gets only the frames that are wide
// enough to see at the present zoom, so that 100,000 stacks stay quick.
"use strict";
(() => {
  const element = (id) => document.getElementById(id);
  const { names, files, frames, brief, stacks, values, measures, first } =
    JSON.parse(element("profile").textContent);
  const MOST_FRAMES = 2500;
  const NARROWEST_PIXELS = 2;
  const ROW_PIXELS = 19;
  const HINT = "Click a frame to zoom, or use the arrow keys and Enter.";
  const UNITS = {
    bytes: [1024, "B", "KiB", "MiB", "GiB", "TiB"],
    nanoseconds: [1000, "ns", "µs", "ms", "s"],
  };

  const totals = measures.map((_, i) => values.reduce((sum, each) => sum + each[i], 0));
  let measure = totals[first] ? first : totals.findIndex((total) => total > 0);
  let zoom = []; // the frames from the root to the zoomed one
  let matches = []; // whether each frame matches the search
  let matchingStacks = []; // the heaviest first
  let nextMatch = 0;
  let searched = "";
  if (measure < 0) {
    element("flame").hidden = true;
    return;
  }

  function amount(value) {
    const [step, ...units] = UNITS[measures[measure].unit] || [1, ""];
    const share = ((100 * value) / totals[measure]).toFixed(1);
    let power = 0;
    for (; value >= step && power < units.length - 1; power++) value /= step;
    const digits = value.toLocaleString("en", { maximumFractionDigits: 2 });
    return `${digits} ${units[power]}`.trim() + ` (${share}%)`;
  }

  const weight = (members) => members.reduce((sum, i) => sum + values[i][measure], 0);
  const matchesFrom = (depth) => (i) => stacks[i].some((frame, at) => at >= depth && matches[frame]);

  const nameAt = (i, depth) => frames[stacks[i][depth]]?.[0];

  function childOf(node, name, members) {
    return {
      name: names[name], label: brief[name], members, value: weight(members),
      found: matchingStacks.length > 0 && members.some((i) => matches[stacks[i][node.depth]]),
      depth: node.depth + 1, above: node,
    };
  }

  // Frames under `narrowest` are pooled into one, which zooms to show them in turn.
  function grow(node, narrowest, budget) {
    const groups = new Map();
    for (const i of node.members) {
      const name = nameAt(i, node.depth);
      if (name === undefined) continue;
      if (!groups.has(name)) groups.set(name, []);
      groups.get(name).push(i);
    }
    const all = Array.from(groups, ([name, members]) => childOf(node, name, members))
      .sort((a, b) => b.value - a.value);
    node.children = all.filter((child) => child.value >= narrowest);
    const thin = all.slice(node.children.length);
    for (const child of node.children) {
      if (budget.left-- > 0) grow(child, narrowest, budget);
    }
    // Zooming must make headway, even where every frame is thin.
    const pools = node === zoom.at(-1) && !node.children.length ? 10 : 1;
    for (const step = Math.ceil(thin.length / pools); thin.length; ) {
      const pooled = thin.splice(0, step);
      const members = pooled.flatMap((child) => child.members);
      node.children.push({
        name: pooled.length > 1 ? `${pooled.length.toLocaleString("en")} small frames` : pooled[0].name,
        found: matchingStacks.length > 0 && members.some(matchesFrom(node.depth)),
        members, value: weight(members), depth: node.depth, above: node, pool: true,
      });
    }
  }

  function draw() {
    const width = element("chart").clientWidth;
    const focus = zoom.at(-1);
    for (let pixels = NARROWEST_PIXELS; ; pixels *= 2) {
      const budget = { left: MOST_FRAMES };
      grow(focus, (focus.value * pixels) / width, budget);
      if (budget.left > 0 || pixels > width) break;
    }
    let tree = { ...focus, self: focus };
    for (const above of zoom.slice(0, -1).reverse()) {
      tree = { name: above.name, value: focus.value, self: above, outer: true, children: [tree] };
    }
    const graph = d3.flamegraph()
      .width(width).cellHeight(ROW_PIXELS).inverted(true).transitionDuration(0).minFrameSize(0.5)
      .label(({ data }) => `${data.name}: ${amount((data.self || data).value)}`)
      .setDetailsHandler((text) => { element("details").textContent = text || HINT; })
      .setColorMapper(({ data }) => colour(data))
      .onClick(({ data }) => zoomTo(data.self || data));
    const hadFocus = element("chart").contains(document.activeElement);
    element("chart").replaceChildren();
    d3.select("#chart").datum(tree).call(graph);
    settle();
    element("details").textContent = HINT;
    const entry = boxOf((node) => node.depth === zoom.length - 1);
    entry.tabIndex = 0;
    if (hadFocus) entry.focus({ preventScroll: true });
    // The zoomed frame comes near the top, with a few of its callers above it.
    const chart = element("chart");
    chart.scrollTop = Math.max(zoom.length - 4, 0) * ROW_PIXELS;
    const isExpanded = element("expand").ariaPressed === "true";
    element("expand").hidden = !isExpanded && chart.scrollHeight <= chart.clientHeight;
  }

  const boxOf = (test) => d3.select("#chart").selectAll("g").filter(test).node();

  // The graph is one stop for the Tab key, and the arrow keys move within it.
  function answerKey(event) {
    const node = event.target.__data__;
    if (!node?.data) return;
    const row = d3.select("#chart").selectAll("g").data()
      .filter((other) => other.depth === node.depth).sort((a, b) => a.x0 - b.x0);
    const neighbours = {
      ArrowUp: node.parent, ArrowDown: node.children?.[0],
      ArrowLeft: row[row.indexOf(node) - 1], ArrowRight: row[row.indexOf(node) + 1],
    };
    if (event.key === "Enter" || event.key === " ") zoomTo(node.data.self || node.data);
    else if (event.key === "Escape") zoomTo(zoom[0]);
    else if (event.key in neighbours) boxOf((other) => other === neighbours[event.key])?.focus();
    else return;
    event.preventDefault();
  }

  // The library slides new frames in whatever its transitionDuration, and leaves two rows blank.
  function settle() {
    const svg = d3.select("#chart svg");
    svg.selectAll("*").interrupt();
    svg.selectAll("g").select("div").text(({ data }) => (data.self || data).label || data.name);
    svg.selectAll("rect").attr("width", function () { return this.parentNode.getAttribute("width"); });
    svg.selectAll("g").attr("tabindex", -1).attr("role", "button")
      .on("focus", function () { element("details").textContent = this.querySelector("title").textContent; });
    svg.attr("height", svg.attr("height") - 2 * ROW_PIXELS);
  }

  function colour(frame) {
    if (frame.found) return "#e58cff";
    if (frame.outer || frame.pool) return "#cfd5dc";
    let hash = 7;
    for (const char of frame.name) hash = (hash * 31 + char.codePointAt(0)) % 9973;
    return `hsl(${12 + (hash % 38)} 90% ${66 + (hash % 11)}%)`;
  }

  function zoomTo(frame) {
    zoom = [];
    for (let node = frame; node; node = node.above) zoom.unshift(node);
    draw();
  }

  function reset() {
    const members = stacks.map((_, i) => i).filter((i) => values[i][measure] > 0);
    zoom = [{ name: "all", members, value: totals[measure], depth: 0 }];
    search();
  }

  const searchTerm = () => element("search").value.trim().toLowerCase();

  function search() {
    const term = (searched = searchTerm());
    const have = (texts) => texts.map((text) => term !== "" && text.toLowerCase().includes(term));
    const [inNames, inFiles] = [have(names), have(files)];
    matches = frames.map(([name, file]) => inNames[name] || inFiles[file]);
    const everywhere = term ? stacks.map((_, i) => i).filter(matchesFrom(0)) : [];
    matchingStacks = everywhere.filter((i) => values[i][measure] > 0)
      .sort((a, b) => values[b][measure] - values[a][measure]);
    nextMatch = 0;
    element("next").hidden = !matchingStacks.length;
    element("found").textContent = term && describeMatches(everywhere);
    draw();
  }

  function describeMatches(everywhere) {
    const { title } = measures[measure];
    if (matchingStacks.length) return `Matches in “${title}”: ${amount(weight(matchingStacks))}`;
    const other = measures.find((_, each) => everywhere.some((i) => values[i][each] > 0));
    return `No match in “${title}”${other ? `, but “${other.title}” has one` : ""}`;
  }

  // Goes to the outermost matching frame of the heaviest stack that hasn't been visited yet.
  function zoomToNextMatch() {
    if (searched !== searchTerm()) search();
    if (!matchingStacks.length) return;
    const stack = matchingStacks[nextMatch];
    let node = zoom[0];
    for (const frame of stacks[stack]) {
      const [name] = frames[frame];
      const { depth } = node;
      node = childOf(node, name, node.members.filter((i) => nameAt(i, depth) === name));
      if (matches[frame]) break;
    }
    const visited = new Set(node.members);
    const later = matchingStacks.findIndex((i, at) => at > nextMatch && !visited.has(i));
    nextMatch = Math.max(later, 0);
    zoomTo(node);
  }

  function afterAPause(action) {
    let timer;
    return () => {
      clearTimeout(timer);
      timer = setTimeout(action, 150);
    };
  }

  measures.forEach(({ title }, i) => {
    if (totals[i]) element("measure").add(new Option(title, i, false, i === measure));
  });
  element("measure").addEventListener("change", (event) => {
    measure = Number(event.target.value);
    reset();
  });
  element("search").addEventListener("input", afterAPause(() => searched !== searchTerm() && search()));
  element("search").addEventListener("keydown", (event) => {
    if (event.key === "Enter") zoomToNextMatch();
  });
  element("next").addEventListener("click", zoomToNextMatch);
  element("chart").addEventListener("keydown", answerKey);
  element("expand").addEventListener("click", ({ target }) => {
    target.ariaPressed = element("chart").classList.toggle("expanded");
  });
  element("reset").addEventListener("click", reset);
  window.addEventListener("resize", afterAPause(draw));
  reset();
})();
