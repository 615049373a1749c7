// The address is the only state. A control changes the address, and the page is drawn from that.

const FILTERS = ["search", "status", "run", "mode", "about", "family", "page"];
const TYPING_MS = 60;
const NO_CELL = { case: "", on: "", in: "" };
const stateNow = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const drawn = {}; // what each part was last drawn from, so that it keeps the keyboard's focus
let lastOpened; // cell
let typing; // a timer
let isTyping = false; // the letters of one search are one step of the history

function go(changes, { isTyped = false } = {}) {
  const next = address({ ...stateNow(), ...changes });
  if (isTyped && isTyping) location.replace(next);
  else location.assign(next);
  draw();
  isTyping = isTyped;
}

// A letter shows at once. Those that follow it closely are taken together, as a browser drops changes of the
// address that come too fast.
function takeSearch() {
  typing = undefined;
  const search = byId("search").value;
  if (search === (stateNow().search ?? "")) return;
  go({ search, page: "" }, { isTyped: true });
  typing = setTimeout(takeSearch, TYPING_MS);
}

function ifChanged(part, inputs, action) {
  const key = JSON.stringify(inputs);
  if (drawn[part] !== key) action();
  drawn[part] = key;
}

function draw() {
  const state = stateNow();
  ifChanged("address", state, () => (isTyping = false));
  const view = byId(`view-${state.view ?? ""}`) ?? byId("view-");
  for (const each of document.querySelectorAll(".view")) each.hidden = each !== view;
  if (!rows.length) return;
  for (const tab of document.querySelectorAll("nav a")) {
    tab.href = address({ ...state, ...NO_CELL, view: tab.dataset.view });
    tab.setAttribute("aria-current", `view-${tab.dataset.view}` === view.id ? "page" : "false");
  }
  const [from, to] = sidesOf(state);
  const values = { search: "", status: "", run: "", mode: "", ...state, from: from.title, to: to.title };
  for (const field of document.querySelectorAll("[name]:is(input, select)")) {
    if (field.value !== values[field.name] && !(typing && field.id === "search")) field.value = values[field.name];
  }
  if (view.id === "view-cases")
    ifChanged("matrix", [narrow.matches, FILTERS.map((name) => state[name])], () => drawMatrix(state));
  if (view.id === "view-porting") ifChanged("port", [from.title, to.title], () => drawPort(from, to));
  ifChanged("bug", [view.id, state.bug, state.of], () => showBug(state));

  const cell = cellOf(state);
  ifChanged("cell", [state.case, state.on, state.in], () => {
    byId("cell").close();
    if (!cell) return;
    lastOpened = cell;
    drawCell(cell);
    byId("cell").showModal();
    byId("cell").scrollTo(0, 0);
  });

  // An address may come from another report.
  const lost = ["status", "run", "mode", "from", "to"]
    .filter((name) => state[name] && byId(name).value !== state[name])
    .map((name) => state[name]);
  if (state.case && !cell) lost.push([state.case, "on", state.on, state.in].join(" ").trim());
  if (state.about && !topics.has(state.about)) lost.push("a cause or a remark");
  byId("lost").hidden = !lost.length;
  byId("lost").textContent = `The address names what this report does not have: ${lost.join("; ")}.`;
}

// What had the focus may be gone: after Back, or when a cell is closed that the address had opened.
function keepFocus() {
  const held = document.activeElement;
  if (byId("cell").open || (held !== document.body && held.getClientRects().length)) return;
  const isLast = ({ cell }) => cell.row === lastOpened?.row && cell.column === lastOpened.column;
  const view = document.querySelector(".view:not([hidden])");
  ([...view.querySelectorAll("#matrix button")].find(isLast) ?? view).focus({ preventScroll: true });
}

function showBug({ bug, of }) {
  for (const each of document.querySelectorAll("#view-bugs .bug")) {
    each.open = each.dataset.topic === bug && each.dataset.run === of;
    if (each.open) each.scrollIntoView({ block: "nearest" });
  }
}

async function copy(button) {
  const source = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(source.textContent);
    button.textContent = "Copied";
  } catch {
    // a page that is served over plain HTTP has no clipboard
    getSelection().selectAllChildren(source);
    button.textContent = "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

function click(event) {
  const target = event.target.closest("button, a[href^='#'], .bug > summary");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (target.cell) go(cellState(target.cell));
  else if (target.matches(".copy")) copy(target);
  else if (target.matches("summary")) {
    event.preventDefault();
    const { open, dataset } = target.parentNode;
    go(open ? { bug: "", of: "" } : { bug: dataset.topic, of: dataset.run });
    target.parentNode.open = !open;
  } else if (target.matches("a")) {
    event.preventDefault();
    location.assign(target.getAttribute("href"));
    draw();
    if (byId("cell").open || target.closest("nav")) return;
    document.querySelector(".view:not([hidden])").focus({ preventScroll: true });
    scrollTo(0, 0);
  }
}

function listen(id, type, action) {
  byId(id).addEventListener(type, action);
}

if (rows.length) {
  const titles = sides.map(({ title }) => title);
  const choices = {
    run: columns.map(({ run }) => run.title),
    mode: columns.map(({ mode }) => mode),
    from: titles,
    to: titles,
  };
  for (const [id, values] of Object.entries(choices)) {
    for (const value of new Set(values)) byId(id).add(new Option(value, value));
  }

  listen("search", "input", () => typing || takeSearch());
  for (const id of ["status", "run", "mode"]) listen(id, "change", () => go({ [id]: byId(id).value, page: "" }));
  listen("filters", "submit", (event) => event.preventDefault());
  listen("filters", "reset", (event) => {
    event.preventDefault();
    byId("search").value = "";
    go(Object.fromEntries(FILTERS.map((name) => [name, ""])));
  });
  for (const id of ["previous", "next"]) {
    listen(id, "click", ({ target }) => {
      if (target.getAttribute("aria-disabled") === "true") return;
      go({ page: target.value === "1" ? "" : target.value });
      byId("shown").scrollIntoView({ block: "nearest" });
    });
  }
  listen("matrix", "keydown", move);
  listen("matrix", "focusin", rove);
  listen("sides", "change", () => go({ from: byId("from").value, to: byId("to").value }));
  listen("swap", "click", () => go({ from: byId("to").value, to: byId("from").value }));
  listen("close", "click", () => go(NO_CELL));
  listen("cell", "close", ({ target }) => !target.open && cellOf(stateNow()) && go(NO_CELL)); // by Escape
  narrow.addEventListener("change", draw);
}
document.addEventListener("click", click);
addEventListener("hashchange", () => {
  draw();
  keepFocus();
});
draw();
