// The matrix, a page of rows at a time. On a narrow screen each row is a block, with its worst cells first.

const MOST_ROWS = 100,
  FEWEST_ROWS = 25,
  CELLS_PER_PAGE = 1000; // laying out cells is what takes time
const SEVERITY = ["fail", "error", "inconclusive", "known", "convention", "pass", "unsupported", NOT_RUN];
const worstFirst = (cells) => [...cells].sort((a, b) => SEVERITY.indexOf(a.status) - SEVERITY.indexOf(b.status));
const narrow = matchMedia("(max-width: 46rem)"); // as in report.css

function drawMatrix(state) {
  const found = chosen(state);
  const length = Math.min(Math.max(Math.floor(CELLS_PER_PAGE / found.columns.length), FEWEST_ROWS), MOST_ROWS);
  const last = Math.max(Math.ceil(found.rows.size / length), 1);
  const page = Math.min(Math.max(parseInt(state.page) || 1, 1), last);
  const start = (page - 1) * length;
  const shown = [...found.rows].slice(start, start + length);
  const isFiltered = Boolean(state.search || state.status || state.about);
  const body = shown.map(([row, matching]) => {
    const all = found.columns.map((column) => cellAt(row, column));
    const cells = narrow.matches ? worstFirst(isFiltered ? matching : all) : all;
    return element(
      "tr",
      {},
      element("th", { scope: "row" }, row.name),
      cells.map((cell) => element("td", edge(cell.column, found.columns), cellButton(cell))),
      element("td", { class: "notes" }, notesOf(matching)),
    );
  });
  byId("matrix").replaceChildren(...(shown.length ? [head(found.columns), element("tbody", {}, body)] : []));
  byId("matrix").querySelector("button")?.setAttribute("tabindex", 0);
  if (shown.length) scrollToWrong();
  const total = `${counted(found.cells, found.ofNotRun ? "cell" : "result")} in ${counted(found.rows.size, "case")}`;
  const part = last > 1 ? `; these are cases ${start + 1} to ${start + shown.length}` : "";
  byId("shown").textContent = shown.length ? total + part : "No case matches";
  for (const [id, to] of [
    ["previous", page - 1],
    ["next", page + 1],
  ]) {
    byId(id).value = to;
    byId(id).setAttribute("aria-disabled", to < 1 || to > last); // `disabled` would drop the keyboard's focus
  }
  const only = [topics.get(state.about) ?? state.about, state.family && `the family ${state.family}`].filter(Boolean);
  byId("about").hidden = !only.length;
  byId("about").replaceChildren(
    element("b", {}, "Only: "),
    ...prose(only.join("; ")),
    " ",
    element("a", { href: address({ ...state, about: "", family: "", page: "" }) }, "Remove"),
  );
}

// The headings and the notes stay in place, so a cell is in view only between them.
function scrollToWrong() {
  const { tHead, parentNode: frame } = byId("matrix");
  const { cells } = tHead.rows[0];
  const [left, right] = [cells[0].offsetWidth, cells[cells.length - 1].offsetWidth];
  frame.style.scrollPadding = `${tHead.offsetHeight}px ${right}px 0 ${left}px`;
  const wrong = byId("matrix").querySelector("td:has(.sign.fail, .sign.error)");
  frame.scrollTo(wrong ? wrong.offsetLeft + wrong.offsetWidth + right - frame.clientWidth : 0, 0);
}

function edge(column, shown) {
  return shown.find((other) => other.run === column.run) === column ? { class: "first" } : {};
}

function head(shown) {
  const widths = new Map();
  for (const { run } of shown) widths.set(run, (widths.get(run) ?? 0) + 1);
  const titles = [...widths].map(([{ title, labels }, colspan]) =>
    element(
      "th",
      { scope: "colgroup", class: "first", colspan, title: labels.join("\n") },
      title,
      labels.length ? " ⚠" : "",
    ),
  );
  const modes = shown.map((column) => {
    const heading = element("th", { scope: "col", ...edge(column, shown) }, element("span", {}, column.mode));
    heading.classList.toggle("upright", widths.get(column.run) > 2);
    return heading;
  });
  return element(
    "thead",
    {},
    [titles, modes].map((cells) => element("tr", {}, element("td", {}), cells, element("td", { class: "notes" }))),
  );
}

function cellButton(cell) {
  const { row, column, status } = cell;
  const label = `${row.name}, ${column.title}: ${status}`;
  const button = element(
    "button",
    { tabindex: -1, title: label, "aria-label": label },
    sign(status),
    narrow.matches ? ` ${column.title}` : "",
  );
  button.cell = cell;
  return button;
}

// Each note once for a run, however many modes have it.
function notesOf(cells) {
  const lines = new Map();
  for (const { column, status, note } of worstFirst(cells)) {
    if (!note) continue;
    const key = `${column.run.title}\n${status}\n${note}`;
    if (!lines.has(key))
      lines.set(key, element("div", { class: status }, element("b", {}, `${column.run.title}: `), prose(note)));
  }
  return [...lines.values()];
}

// The matrix is one stop for Tab, and arrows move within it.
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

function move(event) {
  const from = event.target.closest("td");
  if (!from || !MOVES[event.key] || event.altKey || event.metaKey) return; // those go back and forward
  event.preventDefault();
  const [down, right] = MOVES[event.key];
  const buttons = byId("matrix").tBodies[0].rows[from.parentNode.sectionRowIndex + down]?.querySelectorAll("button");
  buttons?.[Math.min(from.cellIndex - 1 + right, buttons.length - 1)]?.focus();
}

function rove(event) {
  byId("matrix").querySelector("[tabindex='0']")?.setAttribute("tabindex", -1);
  event.target.setAttribute("tabindex", 0);
}
