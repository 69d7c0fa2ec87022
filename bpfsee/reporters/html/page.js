// What every page can do: sort, filter, lead from a row to its details, and copy a command.
"use strict";
(() => {
  const all = (selector, within = document) => Array.from(within.querySelectorAll(selector));
  const ITEMS = ".sortable tbody tr, .trace, .histogram";
  const sections = all("main > section:not(#flame)");

  function make(tag, text, className = "") {
    return Object.assign(document.createElement(tag), { textContent: text, className });
  }

  // Figures with different units are sorted apart. Empty ones go last either way.
  function sortBy(title) {
    const body = title.closest("table").tBodies[0];
    const cells = Array.from(body.rows, (row) => row.cells[title.cellIndex]);
    const numeric = cells.some((cell) => "value" in cell.dataset);
    const before = title.getAttribute("aria-sort");
    const ascending = before ? before === "descending" : !numeric;
    const sign = ascending ? 1 : -1;
    const collator = new Intl.Collator("en", { numeric: true });
    const keyed = cells.map((cell) => ({
      cell, key: numeric ? Number(cell.dataset.value) : cell.textContent, unit: cell.dataset.unit || "",
    }));
    keyed.sort((a, b) => numeric
      ? isNaN(a.key) - isNaN(b.key) || collator.compare(a.unit, b.unit) || sign * (a.key - b.key) || 0
      : sign * collator.compare(a.key, b.key));
    for (const other of title.parentNode.cells) other.removeAttribute("aria-sort");
    title.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    body.replaceChildren();
    for (const { cell } of keyed) body.append(cell.parentNode);
    title.closest(".scroll").scrollTop = 0;
  }

  // A heading that matches, such as a finding's, keeps all that is under it.
  function filter() {
    const term = document.getElementById("filter").value.trim().toLowerCase();
    const has = (element) => element?.textContent.toLowerCase().includes(term);
    let shown = 0;
    for (const section of sections) {
      const items = all(ITEMS, section);
      const isWhole = !term || has(section.querySelector("h2"));
      for (const item of items) item.hidden = !isWhole && !has(item);
      const left = items.filter((item) => !item.hidden).length;
      section.hidden = !isWhole && !left && !has(section);
      for (const table of all(".scroll", section)) table.scrollTop = 0;
      shown += left;
    }
    for (const button of all(".show-all")) button.remove();
    const counts = [shown, all(ITEMS).length].map((count) => count.toLocaleString("en"));
    document.getElementById("filtered").textContent = term && `${counts.join(" of ")} entries`;
  }

  function showEverything() {
    document.getElementById("filter").value = "";
    filter();
  }

  function showOnly(subject, section) {
    showEverything();
    for (const item of all(ITEMS, section)) {
      item.hidden = item.dataset.subject !== subject;
      if (!item.hidden && item.matches(".trace")) item.open = true;
    }
    const button = make("button", "Show all", "show-all");
    button.addEventListener("click", showEverything);
    section.querySelector("h2").after(button);
  }

  // A subject's first row gets a link to each later section that has more about it.
  function linkRows() {
    const firstRows = new Map();
    for (const section of sections) {
      const linked = new Set();
      for (const item of all("[data-subject]", section)) {
        const { subject } = item.dataset;
        const row = firstRows.get(subject);
        if (!row && item.matches("tr")) firstRows.set(subject, item);
        if (!row || section.contains(row) || linked.has(subject)) continue;
        linked.add(subject);
        // The style draws the link's name, so that sorting and filtering don't see it.
        const link = make("a", "", "more");
        link.dataset.name = link.ariaLabel = section.querySelector("h2").textContent.toLowerCase();
        link.href = `#${section.id}`;
        link.addEventListener("click", () => showOnly(subject, section));
        row.querySelector(".subject").append(link);
      }
    }
  }

  async function copy(button) {
    const command = button.closest(".verbatim").querySelector("pre");
    getSelection().selectAllChildren(command);
    try {
      await navigator.clipboard.writeText(command.textContent);
      button.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
    }
  }

  for (const title of all(".sortable th")) {
    title.addEventListener("click", () => sortBy(title));
    // A narrow screen has no columns, and shows each figure under its title.
    for (const row of title.closest("table").tBodies[0].rows) {
      row.cells[title.cellIndex].dataset.title = title.textContent;
    }
  }
  for (const button of all(".verbatim button")) button.addEventListener("click", () => copy(button));
  if (document.getElementById("filter")) {
    document.getElementById("filter").addEventListener("input", filter);
    for (const link of all("nav a")) link.addEventListener("click", showEverything);
    linkRows();
  }
})();
