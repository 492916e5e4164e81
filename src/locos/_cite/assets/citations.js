// Text must stay legible on the strongest shade.
const STRONGEST = 0.6;

function reveal(mark) {
  byId("passages").scrollTop = mark.offsetTop - byId("passages").clientHeight / 3;
}

function passage(row, number, marks) {
  // Offsets count code points, and a string here counts UTF-16 units.
  const characters = [...data.texts[row.passages[number]]];
  const body = text("");
  let done = 0;
  const own = [...marks].filter(([source]) => source.passage === number);
  for (const [source, mark] of own.sort(([a], [b]) => a.start - b.start)) {
    body.append(characters.slice(done, source.start).join(""), mark);
    done = source.end;
  }
  body.append(characters.slice(done).join(""));
  const heading = `Passage ${number} · score for the whole answer ${figure(row.passage_scores[number])}`;
  return element("div", {}, element("h3", {}, heading), body);
}

function showStatement(row, statement) {
  // A sentence that lowers the statement's odds is no source, unless there is no better one.
  const sources = (statement?.sources ?? []).filter((source, rank) => source.score > 0 || rank === 0);
  const marks = new Map(
    sources.map((source, rank) => {
      const mark = element("mark", { title: figure(source.score), className: rank ? "" : "best" }, source.text);
      mark.style.background = shade((STRONGEST * source.score) / Math.abs(sources[0].score), "transparent");
      return [source, mark];
    }),
  );
  byId("passages").replaceChildren(...row.passages.map((_, number) => passage(row, number, marks)));
  byId("sources").replaceChildren(
    ...sources.map((source) => {
      const place = element("div", { className: "note" }, `Passage ${source.passage} · ${figure(source.score)}`);
      const onclick = () => reveal(marks.get(source));
      return element("li", {}, element("button", { onclick }, place, text(source.text)));
    }),
  );
  byId("verdict").className = statement?.supported ? "" : "unsupported";
  byId("verdict").textContent = statement
    ? `${statement.supported ? "Supported" : "Not supported"} (support ${statement.support.toFixed(2)})`
    : "The model gave an empty answer.";
  if (sources.length) reveal(marks.get(sources[0]));
}

function showRow(row) {
  byId("question").textContent = row.question;
  const answer = byId("answer");
  answer.replaceChildren();
  let done = 0;
  for (const statement of row.statements) {
    const start = row.answer.indexOf(statement.text, done);
    const className = statement.supported ? "statement" : "statement unsupported";
    // A button would not wrap like the text around it.
    const button = element("span", { className, role: "button", tabIndex: 0 }, statement.text);
    button.onclick = () => {
      for (const other of answer.children) other.ariaPressed = String(other === button);
      showStatement(row, statement);
    };
    button.onkeydown = (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      button.click();
    };
    answer.append(row.answer.slice(done, start), button);
    done = start + statement.text.length;
  }
  if (row.statements.length) answer.firstElementChild.click();
  else showStatement(row, null);
}

for (const [i, row] of data.rows.entries()) {
  const doubted = row.statements.filter((statement) => !statement.supported).length;
  const label = `${row.id}: ${[...row.question].slice(0, 80).join("")}${doubted ? ` (${doubted} unsupported)` : ""}`;
  byId("row").append(new Option(label, i));
}
const showChosen = () => showRow(data.rows[byId("row").selectedIndex]);
control("row", showChosen);
showChosen();
