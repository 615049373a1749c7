"use strict";
// The results, as data.py packs them, and the pieces that every view is made of.
// Names and messages only ever become text nodes.

const NOT_RUN = "not run";
const byId = (id) => document.getElementById(id);
const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const isWrong = (status) => status === "fail" || status === "error";

const data = JSON.parse(byId("data").textContent);
const text = (place) => data.texts[place];
const statuses = Object.keys(data.signs);
const topics = new Map(data.topics.map(([name, title]) => [name, text(title)]));
const runs = data.runs.map((run) => ({
  title: text(run.title),
  backend: text(run.backend),
  about: text(run.about),
  labels: run.labels.map(text),
  hasGuide: run.hasGuide,
  results: [],
  differences: run.differences.map((each) =>
    Object.fromEntries(Object.entries(each).map(([key, at]) => [key, text(at)])),
  ),
}));
const columns = data.columns.map(([run, mode], place) => ({
  place,
  run: runs[run],
  mode: text(mode),
  title: `${runs[run].title} ${text(mode)}`,
}));
const rows = data.rows.map((name) => ({ name: text(name), cells: [], isWrong: false }));
for (const [row, column, status, rerun, about, note, message, facts, stages, failures] of data.results) {
  const result = {
    row: rows[row],
    column: columns[column],
    status: statuses[status],
    rerun: text(rerun),
    message: text(message),
    topics: about.map((at) => data.topics[at][0]),
    note: text(note),
    facts,
    stages,
    failures,
  };
  result.row.cells[column] = result;
  result.row.isWrong ||= isWrong(result.status);
  result.column.run.results.push(result);
}
columns.sort((a, b) => runs.indexOf(a.run) - runs.indexOf(b.run));
rows.sort((a, b) => b.isWrong - a.isWrong);

const cellAt = (row, column) => row.cells[column.place] ?? { row, column, status: NOT_RUN, topics: [], note: "" };

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.flat(Infinity));
  return made;
}

// What stands between backticks is code, as in words.py.
const spans = (said) => said.split(/`([^`\n]+)`/);
const prose = (said) => spans(said).map((part, at) => (at % 2 ? element("code", {}, part) : part));
const muted = (...children) => element("p", { class: "muted" }, children);

function sign(status) {
  return element("span", { class: `sign ${status.replace(" ", "-")}`, "aria-hidden": true }, data.signs[status]);
}

function copyable(said, what) {
  const button = element("button", { class: "copy", "aria-live": "polite", title: `Copy ${what}` }, "Copy");
  return element("div", { class: "copyable" }, element("pre", { tabindex: 0 }, said), button);
}

function address(state) {
  const given = new URLSearchParams(Object.entries(state).filter(([, value]) => value));
  return `#${given}`.replaceAll("%2F", "/");
}

// A number of results, which leads to those results
function count(number, filters) {
  return element("a", { class: "count", href: address({ view: "cases", ...filters }) }, counted(number, "result"));
}

const cellState = ({ row, column }) => ({ case: row.name, on: column.run.title, in: column.mode });

function cellOf(state) {
  const row = rows.find(({ name }) => name === state.case);
  const column = columns.find(({ run, mode }) => run.title === state.on && mode === state.in);
  return row && column && cellAt(row, column);
}
