// The flame graph. The page holds every stack, but the library gets only the frames that are wide
// enough to see at the present zoom, so that 100,000 stacks stay quick.
"use strict";
(() => {
  const element = (id) => document.getElementById(id);
  const { names, brief, stacks, values, measures, first } = JSON.parse(element("profile").textContent);
  const MOST_FRAMES = 2500;
  const NARROWEST_PIXELS = 2;
  const ROW_PIXELS = 19;
  const HINT = "Click a frame to zoom.";
  const UNITS = {
    bytes: [1024, "B", "KiB", "MiB", "GiB", "TiB"],
    nanoseconds: [1000, "ns", "µs", "ms", "s"],
  };

  const totals = measures.map((_, i) => values.reduce((sum, each) => sum + each[i], 0));
  let measure = totals[first] ? first : totals.findIndex((total) => total > 0);
  let zoom = []; // the frames from the root to the zoomed one
  let matches = names.map(() => false);
  let searching = false;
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
  const matchesFrom = (depth) => (i) => stacks[i].some((name, at) => at >= depth && matches[name]);

  // Frames under `narrowest` are pooled into one, which zooms to show them in turn.
  function grow(node, narrowest, budget) {
    const groups = new Map();
    for (const i of node.members) {
      const name = stacks[i][node.depth];
      if (name === undefined) continue;
      if (!groups.has(name)) groups.set(name, []);
      groups.get(name).push(i);
    }
    const all = Array.from(groups, ([name, members]) => ({
      name: names[name], label: brief[name], found: matches[name],
      members, value: weight(members), depth: node.depth + 1,
    })).sort((a, b) => b.value - a.value);
    node.children = all.filter((child) => child.value >= narrowest);
    const thin = all.slice(node.children.length);
    for (const child of node.children) {
      child.above = node;
      if (budget.left-- > 0) grow(child, narrowest, budget);
    }
    // Zooming must make headway, even where every frame is thin.
    const pools = node === zoom.at(-1) && !node.children.length ? 10 : 1;
    for (const step = Math.ceil(thin.length / pools); thin.length; ) {
      const pooled = thin.splice(0, step);
      const members = pooled.flatMap((child) => child.members);
      node.children.push({
        name: pooled.length > 1 ? `${pooled.length.toLocaleString("en")} small frames` : pooled[0].name,
        found: searching && members.some(matchesFrom(node.depth)),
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
    const chart = d3.flamegraph()
      .width(width).cellHeight(ROW_PIXELS).inverted(true).transitionDuration(0).minFrameSize(0.5)
      .label(({ data }) => `${data.name}: ${amount((data.self || data).value)}`)
      .setDetailsHandler((text) => { element("details").textContent = text || HINT; })
      .setColorMapper(({ data }) => colour(data))
      .onClick(({ data }) => zoomTo(data.self || data));
    element("chart").replaceChildren();
    d3.select("#chart").datum(tree).call(chart);
    settle();
    element("details").textContent = HINT;
  }

  // The library slides new frames in whatever its transitionDuration, and leaves two rows blank.
  function settle() {
    const svg = d3.select("#chart svg");
    svg.selectAll("*").interrupt();
    svg.selectAll("g").select("div").text(({ data }) => (data.self || data).label || data.name);
    svg.selectAll("rect").attr("width", function () { return this.parentNode.getAttribute("width"); });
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

  function search() {
    const term = element("search").value.toLowerCase();
    searching = term !== "";
    matches = names.map((name) => searching && name.toLowerCase().includes(term));
    const found = term && weight(zoom[0].members.filter(matchesFrom(0)));
    element("found").textContent = term && (found ? `Matches: ${amount(found)}` : "No match");
    draw();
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
  element("search").addEventListener("input", afterAPause(search));
  element("reset").addEventListener("click", reset);
  window.addEventListener("resize", afterAPause(draw));
  reset();
})();
