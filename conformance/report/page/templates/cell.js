// One cell: what goes wrong and what to do about it, and only then the numbers.

const WHY_NOT_RUN =
  "This run has no result for the case in this mode. The run may be incomplete, -k or --cases may " +
  "not have selected the case, and under --all a mode may take only a sample of the cases.";

function drawCell(cell) {
  const {
    row,
    column: { run, mode },
    status,
  } = cell;
  byId("cell").lastElementChild.replaceChildren(
    element(
      "div",
      {},
      element("h2", { id: "cell-title" }, row.name),
      element("p", {}, sign(status), " ", element("b", {}, status), ` on ${run.title}, mode ${mode}`),
      run.labels.map((label) => element("p", { class: "label" }, prose(label))),
      status === NOT_RUN ? element("p", {}, WHY_NOT_RUN) : explained(cell),
      elsewhere(cell),
      muted(run.about),
    ),
  );
}

function explained(result) {
  const { run } = result.column;
  const facts = result.facts.map(([term, said]) => [text(term), text(said)]);
  const isCause = ([term]) => ["Cause", "Presumed cause", "Adapter problem"].includes(term);
  const conventions = run.differences.filter((each) => result.topics.includes(each.topic));
  const bugs = [...document.querySelectorAll("#view-bugs .bug")]
    .filter(({ dataset }) => dataset.run === run.title && result.topics.includes(dataset.topic))
    .map((bug) =>
      element(
        "section",
        { class: "known-bug" },
        element("h3", {}, "Known bug: ", bug.querySelector("summary span").cloneNode(true)),
        bug.lastElementChild.cloneNode(true),
      ),
    );
  const own = [terms(facts.filter(isCause)), message(result)];
  return [
    result.status === "known" ? [bugs, own] : [own, bugs],
    conventions.map((each) => difference({ title: `Convention: ${each.subject}`, entries: [[], [each]] }, [SPEC, run])),
    element("h3", {}, "Rerun"),
    element("div", { id: "rerun" }, copyable(result.rerun, "the command that runs it again")),
    findings("Tensors that are off", result.failures),
    findings("The worst tensor of each stage", result.stages),
    terms(facts.filter((fact) => !isCause(fact))),
  ];
}

function terms(facts) {
  return element(
    "dl",
    { class: "brief" },
    facts.map(([term, said], at) => [
      term === facts[at - 1]?.[0] ? "" : element("dt", {}, term),
      element("dd", {}, prose(said)),
    ]),
  );
}

function message({ message: said, status }) {
  if (!said) return [];
  if (status === "known")
    return element("details", {}, element("summary", {}, "What the framework raised"), copyable(said, "the message"));
  const [first, ...rest] = said.trim().split("\n");
  return [
    element("p", {}, prose(first)),
    rest.length ? element("pre", { tabindex: 0 }, rest.join("\n")) : [],
  ];
}

function findings(heading, packed) {
  if (!packed.length) return [];
  const headings = ["stage", "tensor", "step", "error against the bound", "what is off"];
  const body = packed.map(([stage, tensor, said, score, ok, step, rank]) =>
    element(
      "tr",
      {},
      [
        [sign(ok ? "pass" : "fail"), ` ${text(stage)}`],
        text(tensor),
        (step ? `step ${step}` : "start") + (rank === null ? "" : `, rank ${rank}`),
        gauge(text(score), ok),
        prose(text(said)),
      ].map((content) => element("td", {}, content)),
    ),
  );
  const top = element(
    "tr",
    {},
    headings.map((name) => element("th", { scope: "col" }, name)),
  );
  return [
    element("h3", {}, heading),
    element("table", { class: "findings" }, element("thead", {}, top), element("tbody", {}, body)),
  ];
}

function gauge(score, ok) {
  if (!score) return ok ? "exact" : "not exact";
  const isNumber = Number.isFinite(Number(score));
  const share = `--share: ${isNumber ? Math.min((100 * score) / data.limit, 100) : 100}%`;
  return [
    element("span", { class: `gauge ${ok ? "pass" : "fail"}`, style: share }),
    isNumber ? `${score} of ${data.limit}` : score,
  ];
}

function elsewhere({ row, column }) {
  const links = row.cells
    .filter((other) => other.column !== column)
    .map((other) => {
      const place = other.column.title;
      const attributes = {
        href: address({ ...stateNow(), ...cellState(other) }),
        "aria-label": `${place}: ${other.status}`,
      };
      return element("a", attributes, sign(other.status), ` ${place}`);
    });
  return links.length ? [element("h3", {}, "This case elsewhere"), element("p", { class: "legend" }, links)] : [];
}
