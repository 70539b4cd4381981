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
  const search = cases.querySelector("input");
  const axes = JSON.parse(cases.dataset.axes);
  const defaults = Object.entries(axes).map(([name, axis]) => [name, String(axis.default)]);
  const aliases = new Map(Object.entries(axes.dtype.aliases));
  const words = (text) => text.toLowerCase().split(/\s+/).filter(Boolean);
  const setting = (word) => word.split(/=(.*)/, 2);

  const facts = rows.map((row) => {
    const cells = [...row.cells].map((cell) => cell.textContent.toLowerCase());
    const [kernel, result, cause] = cells;
    const { status } = row.dataset;
    const grid = row.dataset.grid.toLowerCase();
    const settings = new Map([...defaults, ...words(row.dataset.settings).map(setting)]);
    const names = new Set([...words(`${kernel} ${result} ${status} ${cause}`), ...settings.values()]);
    const others = { kernel, backend: kernel, result, status, cause, grid };
    Object.entries(others).forEach((pair) => settings.set(...pair));
    return { settings, names, relative: words(row.dataset.relative), text: cells.join(" ") };
  });
  const names = new Set([...words(cases.dataset.kernels), ...facts.flatMap((row) => [...row.names])]);

  // A setting or a name matches whole, so that heads=3 leaves out heads=32, and rope leaves out rope-2.
  // Any other word matches from its start, anywhere in the row.
  const matcher = (word) => {
    const [name, typed] = setting(word);
    if (typed && facts[0].settings.has(name)) {
      const value = axes[name]?.aliases[typed] ?? typed;
      const same = (own) => own === value || words(own)[0] === value || parseFloat(own) === Number(value);
      return (row) => same(row.settings.get(name)) || row.relative.includes(word);
    }
    const whole = aliases.get(word) ?? word;
    if (names.has(whole) && isNaN(whole)) return (row) => row.names.has(whole);
    const pattern = new RegExp("(?<!\\w)" + word.replace(/[^\w]/g, "\\$&"));
    return (row) => pattern.test(row.text);
  };
  const filter = () => {
    const matchers = words(search.value).map(matcher);
    rows.forEach((row, place) => (row.hidden = !matchers.every((matches) => matches(facts[place]))));
    cases.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  };
  // A browser refills the box after Back without telling the page, so the page keeps the words itself.
  search.value = history.state?.filter ?? "";
  const remember = () => history.replaceState({ filter: search.value }, "");
  search.addEventListener("input", () => (filter(), remember()));
  addEventListener("hashchange", remember);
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
