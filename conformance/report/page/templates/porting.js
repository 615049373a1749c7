// What changes between two backends. Each declares how it departs from the spec, so a side that declares
// nothing on a subject has the spec's formula, as far as its results show.

const SPEC = { title: "the spec", backend: "", hasGuide: true, differences: [], results: [] };
const sides = [...runs.filter((run) => run.results.length), SPEC];
const isRight = (result) => result.status === "pass" || result.status === "convention";
const showing = (run, topic) => run.results.filter((result) => result.topics.includes(topic));

function sidesOf(state) {
  const named = (title) => sides.find((side) => side.title === title);
  const usual = sides.length > 2 ? (sides.find((side) => side.backend === "torch") ?? sides[0]) : SPEC;
  const from = named(state.from) ?? usual;
  return [from, named(state.to) ?? sides.find((side) => side.backend !== from.backend)];
}

const PARTS = {
  argument: ["Arguments and defaults", "The same call gives another step until you translate it."],
  convention: ["Other formulas", "These differ by design. Those that showed in the most cases come first."],
  spelling: ["Other spellings", "The same step, written in another way."],
};

// Each side's entries on one subject, the part of the view that they go in, and how many cases show them.
function subject(title, pair) {
  const entries = pair.map((side) => side.differences.filter((each) => each.subject === title));
  const gist = (own) => [...new Set(own.map((each) => each.formula || each.fault || each.remedy))].sort().join();
  const has = (key) => entries.flat().some((each) => each[key]);
  const kind = has("fault") ? "convention" : has("formula") ? "argument" : "spelling";
  const shown = pair.flatMap((side, at) => entries[at].flatMap((each) => showing(side, each.topic)));
  const reach = new Set(shown.map(({ row }) => row)).size;
  return { title, entries, reach, part: gist(entries[0]) === gist(entries[1]) ? "alike" : kind };
}

function drawPort(from, to) {
  if (from === to) return byId("port").replaceChildren(element("p", {}, "Choose two backends."));
  const pair = [from, to];
  const titles = new Set([...to.differences, ...from.differences].map((each) => each.subject));
  const subjects = [...titles].map((title) => subject(title, pair)).sort((a, b) => b.reach - a.reach);
  const inPart = (part) => subjects.filter((each) => each.part === part).map((each) => difference(each, pair));
  const differing = Object.entries(PARTS).flatMap(([part, [heading, about]]) => {
    const found = inPart(part);
    return found.length ? [element("h2", {}, heading), muted(about), found] : [];
  });
  const alike = inPart("alike");
  const folded = element("summary", {}, "Where both depart from the spec in the same way");
  const content = [
    pair.map(cautions),
    differing.length ? differing : element("p", {}, "No difference between these two is declared."),
    alike.length ? element("details", { class: "alike" }, folded, alike) : [],
  ];
  byId("port").replaceChildren(...content.flat(Infinity));
}

// What the differences leave out.
function cautions(side) {
  const counts = [
    ["wrong", "that went wrong"],
    ["known", "with a known bug"],
    ["unsupported", "marked unsupported"],
  ]
    .map(([status, words]) => [side.results.filter((result) => hasStatus(result, status)).length, status, words])
    .filter(([number]) => number)
    .map(([number, status, words], at) => [at ? ", " : "", count(number, { run: side.title, status }), ` ${words}`]);
  const old =
    `The release that ran ${side.title} stored no declarations, so only those that its results name ` +
    "are here. Run the suite again to see all.";
  return [
    side.hasGuide ? [] : element("p", { class: "label" }, old),
    counts.length ? element("p", {}, `Besides what follows, ${side.title} has `, counts, ".") : [],
  ];
}

function difference({ title, entries }, pair) {
  const halves = pair.map((side, at) =>
    element(
      "div",
      { class: "side" },
      element("h4", {}, side.title),
      entries[at].length
        ? entries[at].map((each) => declared(each, side))
        : standard(side, entries[1 - at], pair[1 - at]),
    ),
  );
  return element("article", { class: "difference" }, element("h3", {}, prose(title)), halves);
}

const formula = (said) => (said ? element("pre", { class: "formula" }, said) : []);
const remedy = (entry) =>
  element("p", { class: "remedy" }, element("b", {}, "Remedy: "), prose(entry.remedy || "none is known"));

function declared(entry, side) {
  if (!entry.fault)
    return [formula(entry.formula), entry.formula ? remedy(entry) : element("p", {}, prose(entry.remedy))];
  const shown = showing(side, entry.topic).length;
  return [
    formula(entry.formula),
    element("p", {}, prose(entry.summary)),
    remedy(entry),
    muted(
      shown ? ["Shown by ", count(shown, { run: side.title, about: entry.topic })] : "Not shown by this run",
      prose(entry.modes && `; only in the modes ${entry.modes}`),
      entry.versions && `. Seen on ${entry.versions}`,
      ".",
    ),
  ];
}

// The spec's formula is this side's only if it is right in the cases that tell the two apart.
function standard(side, entries, other) {
  const said = entries.find((each) => each.standard)?.standard;
  if (side === SPEC) return said ? formula(said) : muted("As the spec has it.");
  if (!said && !entries.some((each) => each.fault)) return muted("Nothing declared.");
  const shown = entries.filter((each) => !each.modes).flatMap((each) => showing(other, each.topic));
  const telling = new Set([...shown.map(({ row }) => row.name), ...entries.map((each) => each.case)]);
  const own = side.results.filter((result) => telling.has(result.row.name));
  const lacking = own.filter((result) => result.status === "unsupported");
  const refusal = lacking.length ? [lacking[0].row.name, ": ", prose(lacking[0].message)] : [];
  if (own.length && lacking.length === own.length)
    return element("p", {}, "It cannot run the cases that show this, such as ", refusal);
  const evidence = own.some((result) => isWrong(result.status))
    ? "The spec's formula, but it is wrong in cases that use this."
    : !own.some(isRight)
      ? "The spec's; it declares no other, and these runs do not show whether it has this."
      : shown.length
        ? "The spec's formula, as its results show."
        : "The spec's; it declares no other.";
  return [
    formula(said),
    muted(evidence),
    lacking.length ? muted("That leaves out cases that it cannot run, such as ", refusal) : [],
  ];
}
