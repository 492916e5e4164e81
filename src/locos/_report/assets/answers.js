function answerCell(name, content) {
  const cell = element("td", {}, content);
  cell.dataset.name = name;
  return cell;
}

function graded(answer) {
  if (!answer) return text("not asked", "note");
  const [output, correct] = answer;
  const shown = output.trim() ? text(output) : text("(no text)", "note");
  return element("div", { className: correct ? "right" : "wrong" }, shown);
}

function showAnswers() {
  const task = data.answers[byId("task").value];
  const condition = task.conditions[byId("condition").value];
  const pairs = task.questions.map((question, i) => [question, condition.answers[i]]);
  const changed = pairs.filter(([question, ablated]) => ablated && ablated[1] !== question.intact[1]);
  const rows = (byId("changed").checked ? changed : pairs).map(([question, ablated]) =>
    element("tr", {},
      element("td", {}, text(question.evidence, "note"), text(question.question)),
      answerCell("Gold", text(question.gold)),
      answerCell("Intact", graded(question.intact)),
      answerCell("Ablated", graded(ablated))));
  byId("answer-table").tBodies[0].replaceChildren(...rows);
  const scope = pairs.length < task.total ? `the first ${pairs.length} of ${task.total}` : pairs.length;
  byId("answer-count").textContent =
    `The grade changes on ${changed.length} of ${scope} questions (${condition.mode}). ` +
    "Random controls show their first draw.";
}

function showConditions() {
  const { conditions } = data.answers[byId("task").value];
  const oneMode = conditions.every(({ mode }) => mode === conditions[0].mode);
  byId("condition").replaceChildren(
    ...conditions.map(({ label, mode }, i) => new Option(oneMode ? label : `${label} (${mode})`, i)));
  byId("condition").value = conditions.findLastIndex(({ leading, mode }) => leading && mode === conditions[0].mode);
  byId("condition").value ||= 0;
  showAnswers();
}

byId("task").append(...data.answers.map(({ label }, i) => new Option(label, i)));
byId("task").addEventListener("change", showConditions);
byId("condition").addEventListener("change", showAnswers);
byId("changed").addEventListener("change", showAnswers);
showConditions();
