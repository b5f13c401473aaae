for (const head of document.querySelectorAll("table.sortable th")) {
  head.addEventListener("click", () => {
    const isNumber = head.classList.contains("number");
    const was = head.getAttribute("aria-sort");
    const down = was ? was === "ascending" : isNumber;
    const body = head.closest("table").tBodies[0];
    const order = (one, other) => {
      const [a, b] = [one, other].map((row) => row.cells[head.cellIndex]);
      return isNumber
        ? a.dataset.key - b.dataset.key
        : a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    };
    for (const other of head.parentNode.children) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", down ? "descending" : "ascending");
    body.append(...[...body.rows].sort((a, b) => (down ? order(b, a) : order(a, b))));
  });
}
