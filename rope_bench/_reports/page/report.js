for (const button of document.querySelectorAll(".code button")) {
  button.hidden = !navigator.clipboard;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(button.nextElementSibling.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}

const cases = document.querySelector("#cases");
if (cases) {
  const body = cases.querySelector("tbody");
  const rows = [...body.rows];
  const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());
  const search = cases.querySelector("input");

  // A word matches from its start, so that float16 leaves out bfloat16. A setting matches whole,
  // so that heads=3 leaves out heads=32.
  const pattern = (word) => {
    const literal = word.replace(/[^\w]/g, "\\$&");
    return new RegExp("(?<!\\w)" + literal + (/=\d+$/.test(word) ? "(?!\\d)" : ""));
  };
  const filter = () => {
    const patterns = search.value.toLowerCase().split(/\s+/).filter(Boolean).map(pattern);
    rows.forEach((row, place) => (row.hidden = !patterns.every((word) => word.test(texts[place]))));
    cases.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  };
  search.addEventListener("input", filter);
  filter();

  const headers = [...cases.querySelectorAll("th")];
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = (a, b) =>
    "order" in a.dataset
      ? Number(a.dataset.order) - Number(b.dataset.order) || 0
      : collator.compare(a.textContent, b.textContent);
  headers.forEach((header, column) =>
    header.querySelector("button").addEventListener("click", () => {
      const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      body.append(...[...rows].sort((a, b) => sign * compare(a.cells[column], b.cells[column])));
    }),
  );
}
