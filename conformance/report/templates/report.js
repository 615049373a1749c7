"use strict";
// The matrix and its cells. Names and messages only ever become text nodes.

const MOST_ROWS = 100, FEWEST_ROWS = 25, CELLS_PER_PAGE = 1200; // laying out cells is what takes time
const byId = (id) => document.getElementById(id);

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// The data, as html.py packs it

const data = JSON.parse(byId("data").textContent);
const text = (place) => data.texts[place];
const runs = data.runs.map(([title, about, labels]) => ({
  title: text(title), about: text(about), labels: labels.map(text),
}));
const columns = data.columns.map(([run, mode], place) => ({ place, run, mode: text(mode) }));
const rows = data.rows.map(([name, seed]) => ({ name: text(name) + (seed ? `, seed ${seed}` : ""), cells: [] }));
const results = data.results.map(([row, column, kind, rerun, facts, stages, failures], place) => {
  const [status, sign] = data.statuses[kind];
  const result = { place, row: rows[row], column: columns[column], status, sign, rerun, facts, stages, failures };
  rows[row].cells[column] = result;
  return result;
});

function finding([stage, tensor, message, ok, score, step, rank]) {
  return { stage: text(stage), tensor: text(tensor), message: text(message), ok, score, step, rank };
}

// Filters

function searchable(result) {
  result.searchable ??= [
    result.row.name, runs[result.column.run].title, result.column.mode, result.status,
    ...result.facts.map(([, said]) => text(said)),
    ...result.failures.map((failure) => finding(failure).tensor),
  ].join("\n").toLowerCase();
  return result.searchable;
}

function chosen() {
  const [search, status, run, mode] = ["search", "status", "run", "mode"].map((id) => byId(id).value);
  // Every word must occur, or else the whole phrase if it is in quotes.
  const query = search.trim().toLowerCase();
  const terms = /^".*"$/.test(query) ? [query.slice(1, -1)] : query.split(/\s+/).filter(Boolean);
  const groups = { "": () => true, wrong: (s) => s === "fail" || s === "error", other: (s) => s !== "pass" };
  const hasStatus = groups[status] ?? ((s) => s === status);
  const shown = columns.filter((column) => (!run || column.run === +run) && (!mode || column.mode === mode));
  const matches = (result) =>
    result && hasStatus(result.status) && terms.every((term) => searchable(result).includes(term));
  const found = rows.filter((row) => shown.some((column) => matches(row.cells[column.place])));
  return { rows: found, columns: shown };
}

function filterBy({ search, status = "", run = "" }) {
  byId("search").value = search ? `"${search}"` : "";
  byId("status").value = status;
  byId("run").value = run;
  byId("mode").value = "";
  draw(0);
  byId("cases").scrollIntoView();
  byId("matrix").querySelector("button")?.focus({ preventScroll: true });
}

// The matrix, a page of rows at a time

let page = 0;

function draw(wanted) {
  const found = chosen();
  const fitting = Math.floor(CELLS_PER_PAGE / found.columns.length);
  const length = Math.min(Math.max(fitting, FEWEST_ROWS), MOST_ROWS);
  const last = Math.max(Math.ceil(found.rows.length / length) - 1, 0);
  page = Math.min(Math.max(wanted, 0), last);
  const start = page * length;
  const shown = found.rows.slice(start, start + length);
  const edge = (at) => (found.columns[at].run !== found.columns[at - 1]?.run ? { class: "first" } : {});
  const body = shown.map((row) => element("tr", {},
    element("th", { scope: "row", title: row.name }, row.name),
    ...found.columns.map((column, at) => element("td", edge(at), cell(row.cells[column.place]))),
  ));
  byId("matrix").replaceChildren(head(found.columns, edge), element("tbody", {}, ...body));
  byId("matrix").querySelector("button")?.setAttribute("tabindex", 0);
  byId("matrix").parentNode.scrollTop = 0;
  byId("shown").textContent = shown.length
    ? `Cases ${start + 1} to ${start + shown.length} of ${found.rows.length}` : "No case matches";
  // Not `disabled`, which would drop the keyboard's focus on the last page.
  byId("previous").setAttribute("aria-disabled", page === 0);
  byId("next").setAttribute("aria-disabled", page === last);
}

function head(shown, edge) {
  const spans = new Map();
  for (const { run } of shown) spans.set(run, (spans.get(run) ?? 0) + 1);
  const titles = [...spans].map(([run, colspan]) => {
    const { title, labels } = runs[run];
    const attributes = { scope: "colgroup", class: "first", colspan, title: labels.join("\n") };
    return element("th", attributes, title + (labels.length ? " ⚠" : ""));
  });
  const modes = shown.map((column, at) => {
    const heading = element("th", { scope: "col", ...edge(at) }, element("span", {}, column.mode));
    heading.classList.toggle("upright", spans.get(column.run) > 2);
    return heading;
  });
  return element("thead", {}, ...[titles, modes].map((cells) => element("tr", {}, element("td", {}), ...cells)));
}

function cell(result) {
  if (!result) return "";
  const { row, column, status } = result;
  const label = `${row.name}, ${runs[column.run].title} ${column.mode}: ${status}`;
  const attributes = { class: `sign ${status}`, tabindex: -1, "data-result": result.place, title: label };
  return element("button", { ...attributes, "aria-label": label }, result.sign);
}

// The matrix is one stop for Tab; arrows move within it, past empty cells.
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

function move(event) {
  const from = event.target.closest("td");
  if (!from || !MOVES[event.key]) return;
  event.preventDefault();
  const [down, right] = MOVES[event.key];
  const body = byId("matrix").tBodies[0];
  let [row, column] = [from.parentNode.sectionRowIndex, from.cellIndex];
  for (let next = from; next; ) {
    next = body.rows[(row += down)]?.cells[(column += right)];
    const button = next?.querySelector("button");
    if (button) return button.focus();
  }
}

function rove(event) {
  byId("matrix").querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
  event.target.setAttribute("tabindex", 0);
}

// One cell

function sign(status) {
  const [, drawn] = data.statuses.find(([name]) => name === status);
  return element("span", { class: `sign ${status}`, role: "img", "aria-label": status }, drawn);
}

function score(found) {
  if (found.score === null) return ["exact"];
  const share = `--share: ${Math.min((100 * found.score) / data.limit, 100)}%`;
  const value = found.score < 1e4 ? found.score : found.score.toExponential(1);
  const gauge = element("span", { class: `gauge ${found.ok ? "pass" : "fail"}`, style: share });
  return [gauge, `${value} of ${data.limit}`];
}

function findings(heading, found) {
  if (!found.length) return [];
  const headings = ["stage", "tensor", "step", "error against the bound", "what is off"];
  const body = found.map((one) => element("tr", {}, ...[
    [sign(one.ok ? "pass" : "fail"), ` ${one.stage}`],
    [one.tensor],
    [(one.step || "start") + (one.rank === null ? "" : `, rank ${one.rank}`)],
    score(one),
    [one.message],
  ].map((content) => element("td", {}, ...content))));
  const top = element("tr", {}, ...headings.map((name) => element("th", { scope: "col" }, name)));
  const table = element("table", {}, element("thead", {}, top), element("tbody", {}, ...body));
  return [element("h3", {}, heading), element("div", { class: "scroll" }, table)];
}

function open(result) {
  const run = runs[result.column.run];
  const facts = result.facts.flatMap(([term, said], at) => [
    term === result.facts[at - 1]?.[0] ? "" : element("dt", {}, text(term)),
    element("dd", {}, text(said)),
  ]);
  const failures = result.failures.map(finding);
  failures.sort((a, b) => (a.step ?? 0) - (b.step ?? 0) || (b.score ?? 0) - (a.score ?? 0));
  byId("cell").lastElementChild.replaceChildren(
    element("h2", { id: "cell-title" }, result.row.name),
    element("p", {}, sign(result.status), " ", element("b", {}, result.status), ` on ${run.title}, mode ${result.column.mode}`),
    element("p", { class: "muted" }, run.about),
    ...run.labels.map((label) => element("p", { class: "label" }, label)),
    element("dl", {}, ...facts),
    element("h3", {}, "Rerun"),
    element("pre", {}, text(result.rerun)),
    ...findings("The worst tensor of each stage", result.stages.map(finding)),
    ...findings("Tensors that are off", failures),
  );
  byId("cell").showModal();
}

// Start

for (const run of new Set(columns.map((column) => column.run))) byId("run").add(new Option(runs[run].title, run));
for (const mode of new Set(columns.map((column) => column.mode))) byId("mode").add(new Option(mode, mode));

byId("search").addEventListener("input", () => draw(0));
byId("filters").addEventListener("change", (event) => event.target.matches("select") && draw(0));
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("filters").addEventListener("reset", () => setTimeout(draw, 0, 0)); // fields are cleared after the event
byId("previous").addEventListener("click", () => draw(page - 1));
byId("next").addEventListener("click", () => draw(page + 1));
byId("matrix").addEventListener("keydown", move);
byId("matrix").addEventListener("focusin", rove);
document.addEventListener("click", (event) => {
  const asked = event.target.closest("button")?.dataset ?? {};
  if (asked.result) open(results[asked.result]);
  else if (asked.run) filterBy(asked);
});
draw(0);
