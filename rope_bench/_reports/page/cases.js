// The list of failing cases. The filter's box holds all that was chosen: the menus only write to it.
const PAGE = 100;
const section = document.querySelector("#cases");
const part = (selector) => section.querySelector(selector);
const box = part("input");
const headers = [...section.querySelectorAll("th")];
const collator = new Intl.Collator("en", { numeric: true });
const number = (count) => count.toLocaleString("en");

const data = JSON.parse(part("script").textContent);
const columns = new Map(Object.entries(data.columns));
const fields = Object.entries({ ...data.columns, ...data.shown });
const rows = Array.from({ length: data.count }, (_, place) =>
  Object.fromEntries(fields.map(([name, { values, codes }]) => [name, values[codes[place] ?? 0]])),
);
for (const row of rows) row.reason = row.prose.join("");

// A value may hold spaces, so the longest one that the text starts with is taken, or else one word.
function leadingValue(text, names) {
  const starts = (value) =>
    text.slice(0, value.length).toLowerCase() === value.toLowerCase() && !text[value.length]?.trim();
  const known = names.flatMap((name) => columns.get(name).values.filter(starts));
  return text.slice(0, Math.max(...[...known, text.match(/^\S*/)[0]].map((value) => value.length)));
}

// The column's own spelling of a typed value, if it has that value. 10000 is 10000.0.
function valueIn(name, typed) {
  const { values } = columns.get(name);
  const same = (value) => value.toLowerCase() === typed.toLowerCase() || (value && typed && +value === +typed);
  return values.includes(typed) ? typed : values.find(same);
}

function settingTerm(name, typed) {
  const value = valueIn(name, typed);
  const { values } = columns.get(name);
  const others = values.length <= 12 ? ` They have: ${values.map((own) => own || "empty").join(", ")}.` : "";
  const reading =
    value === undefined ? `No failing case has ${name}=${typed}.${others}` : `${name} is ${value || "empty"}`;
  return { name, value, reading, matches: (row) => row[name] === value };
}

function wordTerm(word, names) {
  const meanings = names.map((name) => settingTerm(name, word)).filter((term) => term.value !== undefined);
  if (meanings.length === 1) return meanings[0];
  if (meanings.length) {
    const readings = meanings.map((term) => `${term.reading} (${number(rows.filter(term.matches).length)})`);
    return { reading: readings.join(", or "), matches: (row) => meanings.some((term) => term.matches(row)) };
  }
  return {
    reading: `the reason contains “${word}”, as no column has that value`,
    matches: (row) => row.reason.toLowerCase().includes(word.toLowerCase()),
  };
}

function termsOf(text) {
  const terms = [];
  const wordColumns = [...data.offered, "case"];
  for (let rest = text.trimStart(); rest; rest = rest.slice(terms.at(-1).typed.length).trimStart()) {
    const name = rest.match(/^(\w+)=/)?.[1].toLowerCase();
    if (columns.has(name)) {
      const value = leadingValue(rest.slice(name.length + 1), [name]);
      terms.push({ ...settingTerm(name, value), typed: `${name}=${value}` });
    } else {
      const word = leadingValue(rest, wordColumns);
      terms.push({ ...wordTerm(word, wordColumns), typed: word });
    }
  }
  return terms;
}

const matching = (terms) => rows.filter((row) => terms.every((term) => term.matches(row)));
const element = (tag, textContent) => Object.assign(document.createElement(tag), { textContent });

function addMenu(name) {
  const menu = Object.assign(element("select"), { name });
  const label = element("label", name);
  label.append(menu);
  section.querySelectorAll(".menus")[data.main.includes(name) ? 0 : 1].append(label);
  menu.addEventListener("change", () => {
    const others = termsOf(box.value).filter((term) => term.name !== name);
    const chosen = menu.selectedIndex ? [`${name}=${menu.value}`] : [];
    box.value = [...others.map((term) => term.typed), ...chosen].join(" ");
    change({ filter: box.value, limit: PAGE });
  });
  const values = columns.get(name).values.toSorted(collator.compare);
  menu.append(new Option("any"), ...values.map((value) => new Option("", value)));
  return menu;
}

// Each value is offered with the count that choosing it would give.
function fillMenu(menu, terms) {
  const { name } = menu;
  const counts = new Map();
  for (const row of matching(terms.filter((term) => term.name !== name))) {
    counts.set(row[name], (counts.get(row[name]) ?? 0) + 1);
  }
  const options = [...menu.options].slice(1);
  for (const option of options) {
    option.text = `${option.value || "empty"} (${number(counts.get(option.value) ?? 0)})`;
  }
  const chosen = terms.find((term) => term.name === name);
  menu.selectedIndex = 1 + options.findIndex((option) => option.value === chosen?.value);
}

function drawn(row) {
  const line = part("template").content.firstChild.cloneNode(true);
  const parts = line.querySelectorAll("td:not(:last-child), code, small");
  const texts = [row.kernel, row.result, row.cause, row.ratio, row.error, "", row.axes];
  [...texts, `${row.grid} · ${row.case}`].forEach((text, place) => (parts[place].textContent = text));
  line.cells[5].append(...row.prose.map((text, place) => (place % 2 ? element("code", text) : text)));
  line.cells[1].className = row.status === "xfail" ? "warn" : "bad";
  return line;
}

function draw() {
  const terms = termsOf(view.filter);
  const found = matching(terms);
  if (view.key) found.sort((a, b) => view.sign * collator.compare(a[view.key], b[view.key]));
  part("tbody").replaceChildren(...found.slice(0, view.limit).map(drawn));
  part("output").value = `${number(found.length)} of ${number(rows.length)}`;
  part(".readings").replaceChildren(...terms.map((term) => element("li", term.reading)));
  part(".more").hidden = found.length <= view.limit;
  part(".more").textContent = `Show more (${number(found.length - view.limit)} left)`;
  for (const menu of menus) fillMenu(menu, terms);
  for (const header of headers) {
    header.ariaSort = header.dataset.key === view.key ? (view.sign > 0 ? "ascending" : "descending") : null;
  }
}

// The view is kept in the browser's history, so that Back and a reload show the same rows.
const view = { filter: "", key: "", sign: 1, limit: PAGE, ...history.state };
const remember = () => history.replaceState(view, "");
function change(changes) {
  Object.assign(view, changes);
  remember();
  draw();
}

const menus = data.offered.filter((name) => columns.get(name).values.length > 1).map(addMenu);
part("details").hidden = !part("details select");
box.value = view.filter;
box.addEventListener("input", () => change({ filter: box.value, limit: PAGE }));
part(".more").addEventListener("click", () => change({ limit: view.limit + 5 * PAGE }));
for (const header of headers) {
  const { key } = header.dataset;
  header.firstChild.addEventListener("click", () => change({ key, sign: key === view.key ? -view.sign : 1 }));
}
addEventListener("hashchange", remember);
draw();
