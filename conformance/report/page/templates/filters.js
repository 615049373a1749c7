// Which cells the address asks for.

const STATUS_GROUPS = new Map([
  ["wrong", isWrong],
  ["other", (status) => status !== "pass" && status !== NOT_RUN],
]);
const hasStatus = ({ status }, wanted) => !wanted || (STATUS_GROUPS.get(wanted)?.(status) ?? status === wanted);
const plain = (said) => spans(said).join("").replace(/\s+/g, " ").toLowerCase();

// Words, and phrases in straight or curly quotes. A bare word that is a status means that status.
function termsOf(search) {
  const found = plain(search).matchAll(/["“”]([^"“”]*)["“”]?|not run\b|[^\s"“”]+/g);
  return [...found].map(([whole, phrase]) => {
    const words = phrase ?? whole;
    return { words, isStatus: statuses.includes(words) && (phrase === undefined || words === NOT_RUN) };
  });
}

// Only what the matrix shows of a cell. Texts repeat, so each is made plain once.
const plainTexts = new Map();
const plainOnce = (said) => plainTexts.get(said) ?? plainTexts.set(said, plain(said)).get(said);

function shows(cell, words) {
  const { row, column, status, note } = cell;
  cell.texts ??= [row.name, column.title, status, note && `${column.run.title}: ${note}`].map(plainOnce);
  return cell.texts.some((said) => said.includes(words));
}

// The rows and the columns that have a matching cell, and how many cells match.
function chosen({ search = "", status, run, mode, about, family }) {
  const terms = termsOf(search);
  const hasTerms = (cell) =>
    terms.every(({ words, isStatus }) => (isStatus ? cell.status === words : shows(cell, words)));
  const phrase = terms.length > 1 && plain(search).trim(); // as in: no known cause
  const matches = (cell) =>
    hasStatus(cell, status) &&
    (!about || cell.topics.includes(about)) &&
    (hasTerms(cell) || (phrase && shows(cell, phrase)));
  const ofNotRun = status === NOT_RUN || terms.some(({ words }) => words === NOT_RUN);
  const among = columns.filter((column) => (!run || column.run.title === run) && (!mode || column.mode === mode));
  const found = { rows: new Map(), cells: 0, ofNotRun };
  const used = new Set();
  for (const row of rows) {
    if (family && row.name.split(/\/|, seed | #/)[0] !== family) continue;
    const cells = [];
    for (const column of among) {
      const cell = ofNotRun ? cellAt(row, column) : row.cells[column.place];
      if (cell && matches(cell)) cells.push(cell);
    }
    for (const cell of cells) used.add(cell.column);
    if (cells.length) found.rows.set(row, cells);
    found.cells += cells.length;
  }
  return { ...found, columns: among.filter((column) => used.has(column)) };
}
