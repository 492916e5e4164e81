function answerCell(name, content) {
  const cell = element("td", {}, content);
  cell.dataset.name = name;
  return cell;
}

function graded([output, correct, cut]) {
  const shown = output.trim() ? text(output) : text("(no text)", "note");
  return element("div", { className: correct ? "right" : "wrong" }, element("div", {}, shown, cut ? text("(cut short)", "note") : ""));
}

function showAnswers() {
  const { questions, conditions, label } = data.answers[byId("task").value];
  const { answers, note } = conditions[byId("condition").value];
  const rows = answers
    .map(([index, ablated]) => [questions[index], ablated])
    .filter(([question, ablated]) => !byId("changed").checked || ablated[1] !== question.intact[1])
    .map(([question, ablated]) =>
      element("tr", {},
        element("td", {}, text(question.evidence, "note"), text(question.question)),
        answerCell("Gold", text(question.gold)),
        answerCell("Intact", graded(question.intact)),
        answerCell("Ablated", graded(ablated))));
  byId("answer-table").tBodies[0].replaceChildren(...rows);
  nameRun(byId("answer-table"), label);
  byId("answer-count").textContent = note;
}

function showConditions() {
  const { conditions } = data.answers[byId("task").value];
  const oneMode = conditions.every(({ mode }) => mode === conditions[0].mode);
  byId("condition").replaceChildren(
    ...conditions.map(({ label, mode }, i) => new Option(oneMode ? label : `${label} (${mode})`, i)));
  byId("condition").value = conditions.findLastIndex(({ leading, mode }) => leading && mode === conditions[0].mode);
  byId("condition").value ||= 0;
  control("condition", showAnswers);
  showAnswers();
}

byId("task").append(...data.answers.map(({ label }, i) => new Option(label, i)));
control("task", () => {
  choices.delete("condition");
  showConditions();
});
control("changed", showAnswers);
showConditions();
