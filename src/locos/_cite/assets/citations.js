const VERDICTS = {
  supported: "Supported",
  contradicted: "Contradicted",
  unsupported: "Unsupported",
  "no-claim": "Makes no claim",
  unchecked: "Not checked",
};
const isProblem = (statement) => statement.supported === false || statement.marks.some((mark) => mark.right === false);
const menu = byId("row");
// The place of the chosen statement in its row.
let chosen = 0;

// The text from start to end, with each span replaced by its node. Spans that overlap are skipped.
function spliced(characters, start, end, spans, node) {
  const parts = [];
  for (const span of spans.toSorted((a, b) => a.start - b.start)) {
    if (span.start < start) continue;
    parts.push(characters.slice(start, span.start).join(""), node(span));
    start = span.end;
  }
  return [...parts, characters.slice(start, end).join("")];
}

function label(row, number) {
  const [, id, title] = row.passages[number];
  return [`[${number + 1}]`, ...[title, id].filter(Boolean).flatMap((part, i) => [i ? " · " : " ", element("bdi", {}, part)])];
}

function showStatement(row, index) {
  chosen = index;
  const statement = row.statements[index];
  for (const [i, node] of [...byId("answer").children].entries()) node.ariaPressed = String(i === index);
  const quotes = [...(statement?.citations ?? []), ...(statement?.contradictions ?? [])];
  const shaded = new Map(quotes.map((quote) => [quote, element("mark", {}, quote.text)]));
  byId("passages").replaceChildren(
    ...row.passages.flatMap(([at], number) => {
      // Offsets count code points, and a string here counts UTF-16 units.
      const own = quotes.filter((quote) => quote.passage === number);
      const parts = spliced([...data.texts[at]], 0, undefined, own, (quote) => shaded.get(quote));
      return [element("h3", {}, ...label(row, number)), element("div", { className: "text" }, ...parts)];
    }),
  );
  if (!row.passages.length) byId("passages").append(element("h3", {}, "No passages"));
  byId("citations").replaceChildren(
    ...quotes.map((quote) => {
      const place = element("div", { className: "note" }, ...label(row, quote.passage));
      const onclick = () => shaded.get(quote).scrollIntoView({ block: "nearest" });
      return element("li", {}, element("button", { onclick }, place, text(quote.text)));
    }),
  );
  byId("marks").replaceChildren(
    ...(statement?.marks ?? []).map((mark) => {
      const finding = { true: "is right", false: "is wrong", null: "was not checked" }[mark.right];
      const unknown = mark.right === false ? " (no such passage)" : "";
      const target = mark.passage === null ? unknown : ` (passage ${mark.passage + 1})`;
      const isPlain = mark.passage !== null && mark.text === `[${mark.passage + 1}]`;
      return element("li", {}, `The answer's mark ${mark.text}${isPlain ? "" : target} ${finding}.`);
    }),
  );
  byId("chosen").className = byId("passages").className = statement?.verdict ?? (row.error ? "error" : "no-claim");
  const support = statement?.support == null ? "" : ` (support ${statement.support.toFixed(2)})`;
  byId("verdict").textContent = statement ? VERDICTS[statement.verdict] + support : (row.error ?? "The answer has no statements.");
  if (quotes.length) byId("passages").scrollTop = shaded.get(quotes[0]).offsetTop - byId("passages").clientHeight / 3;
}

function statementNode(row, characters, statement) {
  const isWrong = (mark) => statement.marks.some((each) => each.start === mark.start && each.right === false);
  const markNode = (mark) => element(isWrong(mark) ? "s" : "b", {}, characters.slice(mark.start, mark.end).join(""));
  const parts = spliced(characters, statement.start, statement.end, statement.marks, markNode);
  // A button would not wrap like the text around it.
  const node = element("span", { className: `statement ${statement.verdict}`, role: "button", tabIndex: 0, title: VERDICTS[statement.verdict] }, ...parts);
  node.dataset.cited = [...new Set(statement.citations.map((each) => ` ${each.passage + 1}`))].join(",");
  node.onclick = () => {
    showStatement(row, row.statements.indexOf(statement));
    node.focus({ preventScroll: true });
    node.scrollIntoView({ block: "nearest" });
  };
  node.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    node.click();
  };
  return node;
}

function showRow() {
  const row = data.rows[menu.selectedIndex];
  const characters = [...row.answer];
  byId("question").textContent = row.question;
  byId("tally").textContent = data.rows.length > 1 ? row.tally : "";
  byId("generated").hidden = !row.generated;
  byId("answer").replaceChildren(...spliced(characters, 0, undefined, row.statements, (each) => statementNode(row, characters, each)));
  showStatement(row, 0);
}

// Every problem as [row, statement], in order. A row that could not be cited is one too.
const problems = data.rows.flatMap((row, r) => (row.error ? [[r, 0]] : row.statements.flatMap((each, s) => (isProblem(each) ? [[r, s]] : []))));
byId("next").hidden = !problems.length;
byId("next").onclick = () => {
  const [r, s] = problems.find(([r, s]) => r > menu.selectedIndex || (r === menu.selectedIndex && s > chosen)) ?? problems[0];
  menu.selectedIndex = r;
  menu.onchange();
  byId("answer").children[s]?.click();
  byId("next").focus();
};

for (const [i, row] of data.rows.entries()) {
  // The count comes first, since a narrow menu cuts off the end.
  const count = row.statements.filter(isProblem).length;
  const state = row.error ? "Not cited" : `${count || "No"} problem${count === 1 ? "" : "s"}`;
  menu.append(new Option([state, row.id, [...row.question].slice(0, 80).join("")].filter(Boolean).join(" · "), i));
}
control("row", showRow);
showRow();
