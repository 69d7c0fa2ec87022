// Sorts a table by the column whose title was clicked. Empty figures go last either way.
"use strict";
for (const title of document.querySelectorAll(".sortable th")) {
  title.addEventListener("click", () => {
    const body = title.closest("table").tBodies[0];
    const cells = Array.from(body.rows, (row) => row.cells[title.cellIndex]);
    const numeric = cells.some((cell) => "value" in cell.dataset);
    const before = title.getAttribute("aria-sort");
    const ascending = before ? before === "descending" : !numeric;
    const sign = ascending ? 1 : -1;
    const collator = new Intl.Collator("en", { numeric: true });
    const keyed = cells.map((cell) => [numeric ? Number(cell.dataset.value) : cell.textContent, cell]);
    keyed.sort(([a], [b]) =>
      numeric ? isNaN(a) - isNaN(b) || sign * (a - b) || 0 : sign * collator.compare(a, b));
    for (const other of title.parentNode.cells) other.removeAttribute("aria-sort");
    title.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    body.replaceChildren();
    for (const [, cell] of keyed) body.append(cell.parentNode);
  });
}
