const FIRST_ROWS = 100;
const view = { run: data.runs[0], head: 0 };

// A unit is what a cell and a row stand for: one query head, or the heads of one KV group.
for (const run of data.runs) {
  run.detectors = new Map(Object.entries(run.detectors));
  run.units = { query: [], kv: [] };
  run.queryHeads.forEach((count, layer) => {
    const size = count / run.kvHeads[layer];
    for (let row = 0; row < count; row++) {
      const head = run.units.query.length;
      if (row % size === 0) run.units.kv.push({ layer, row: row / size, members: [] });
      run.units.kv.at(-1).members.push(head);
      run.units.query.push({ layer, row, members: [head], group: run.units.kv.length - 1 });
    }
  });
}

const level = () => byId("grouping").value;
const scoresOf = (run) => run.detectors.get(byId("detector").value);
const nameOf = ({ layer, row }) => `${layer}-${row}`;
const chosenUnit = () => (level() === "kv" ? view.run.units.query[view.head].group : view.head);

function placed(tag, className, area, ...children) {
  const node = element(tag, { className }, ...children);
  node.style.gridArea = area;
  return node;
}

function ticks(count, most) {
  const step = [1, 2, 4, 8, 16].find((step) => count / step <= most) ?? 32;
  return Array.from({ length: Math.ceil(count / step) }, (_, i) => i * step);
}

// Tab stops at one of the buttons, and the arrow keys move among them.
function roving(container, neighbour) {
  container.onkeydown = (event) => {
    const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (!step || event.altKey || !event.target.run) return;
    event.preventDefault();
    const next = neighbour(event.target, ...step);
    if (!next) return;
    next.focus();
    pick(next);
  };
}

function heatMap(run) {
  const byGroup = level() === "kv";
  const { score } = scoresOf(run)[level()];
  const layers = run.queryHeads.length;
  const rows = Math.max(...(byGroup ? run.kvHeads : run.queryHeads));
  const end = peak(score);
  const map = element("div", { className: Math.max(layers, rows) > 48 ? "map dense" : "map" });
  const height = Math.round(Math.min(26, Math.max(5, (data.runs.length > 1 ? 200 : 290) / rows)));
  map.style.gridTemplate = `repeat(${rows}, ${height}px) 16px auto / 16px 20px repeat(${layers}, minmax(0, 1fr))`;
  const cells = run.units[level()].map(({ layer, row }, unit) => {
    const cell = placed("button", "cell", `${row + 1} / ${layer + 3}`);
    cell.style.background = shade(score[unit] / end, "var(--card)");
    const title = `${byGroup ? `layer ${layer}, KV group ${row}` : `head ${layer}-${row}`}: ${figure(score[unit])}`;
    return Object.assign(cell, { run, unit, layer, row, title, onclick: () => pick(cell) });
  });
  roving(map, ({ layer, row }, across, down) => {
    const inLine = cells.filter((cell) => (across ? cell.row === row : cell.layer === layer));
    return inLine[inLine.findIndex((cell) => cell.layer === layer && cell.row === row) + across + down];
  });
  map.append(
    ...cells,
    ...ticks(rows, 8).map((row) => placed("div", "tick", `${row + 1} / 2`, row)),
    ...ticks(layers, 10).map((layer) => placed("div", "tick", `${rows + 1} / ${layer + 3}`, layer)),
    placed("div", "axis down", `1 / 1 / ${rows + 1}`, byGroup ? "KV group" : "head"),
    placed("div", "axis", `${rows + 2} / 3 / auto / -1`, "layer"));
  const scale = element("div", { className: "scale" }, figure(-end), element("i"), figure(end));
  return [map, scale, Object.assign(element("p", { className: "readout" }), { run })];
}

function showMaps() {
  byId("maps").replaceChildren(...data.runs.filter(scoresOf).map((run) => {
    const title = data.runs.length > 1 ? [element("h3", {}, text(run.label))] : [];
    return Object.assign(element("div", {}, ...title, element("div", {}, ...heatMap(run))), { run });
  }));
}

function showTable() {
  const { run } = view;
  const [asked, ascending] = [choices.get("sort") ?? "rank", choices.get("order") !== "descending"];
  const [scores, units] = [scoresOf(run)[level()], run.units[level()]];
  const sortKey = Object.hasOwn(scores, asked) || asked === "index" ? asked : "score";
  const key = (i) => (sortKey === "index" ? i : scores[sortKey][i]);
  // Rounded scores can tie, and then the exact rank decides.
  const order = [...units.keys()].sort((a, b) => key(a) - key(b) || scores.rank[b] - scores.rank[a]);
  if (!ascending) order.reverse();
  const tied = new Set(scores.rank.filter((rank, i) => scores.rank.indexOf(rank) !== i));
  const rows = order.filter((unit, place) => choices.has("all") || place < FIRST_ROWS || unit === chosenUnit()).map((unit) => {
    const button = Object.assign(element("button", {}, nameOf(units[unit])), { run, unit });
    const numbers = [scores.score, scores.low, scores.high].filter(Boolean).map((column) => figure(column[unit]));
    const rank = scores.rank[unit];
    const cells = [tied.has(rank) ? `${rank} (tied)` : rank, button, ...numbers];
    return element("tr", { onclick: () => pick(button, true) }, ...cells.map((cell) => element("td", { className: "number" }, cell)));
  });
  const table = byId("head-table");
  table.tBodies[0].replaceChildren(...rows);
  nameRun(table, run.label);
  for (const header of table.querySelectorAll("th")) {
    const { key } = header.dataset;
    header.hidden = key !== "index" && !(key in scores);
    header.ariaSort = key !== sortKey ? null : ascending ? "ascending" : "descending";
    if (key === "index") header.firstChild.textContent = level() === "kv" ? "KV group" : "Head";
  }
  byId("all-heads").hidden = rows.length === order.length;
  byId("all-heads").textContent = `Show all ${order.length} ${level() === "kv" ? "groups" : "heads"}`;
}

function splitBars(means, binTrials) {
  const [low, high] = [Math.min(0, ...means), Math.max(0, ...means)];
  const percent = (value) => `${(100 * value) / (high - low || 1)}%`;
  let next = 0;
  const bin = (label) => {
    const [mean, trials] = [means[next], binTrials[next++]];
    if (!trials) return "";
    const bar = element("i");
    bar.style.left = percent(Math.min(0, mean) - low);
    bar.style.width = percent(Math.abs(mean));
    bar.style.background = mean < 0 ? "var(--negative)" : "var(--positive)";
    return element("div", { className: "bin" },
      text(label),
      element("div", { className: "track" }, bar),
      element("span", { className: "number" }, figure(mean)),
      element("span", { className: "number note" }, `n=${trials}`));
  };
  const splits = view.run.splits.map(([title, bins]) => element("div", {}, element("h4", {}, title), ...bins.map(bin)));
  return element("div", { className: "splits" }, ...splits);
}

function example({ id, evidence, question, output }, score) {
  return element("div", { className: "example" },
    text(evidence),
    element("div", {}, element("bdi", {}, question), " → ", element("b", {}, element("bdi", {}, output))),
    element("div", { className: "note" }, `score ${figure(score)} on `, element("bdi", {}, id)));
}

function placeOf(rank, i, noun) {
  const others = rank.filter((other) => other === rank[i]).length - 1;
  const tie = `Tied with ${others} other ${noun}${others > 1 ? "s" : ""} for ranks ${rank[i]} to ${rank[i] + others}`;
  return others ? `${tie} of ${rank.length}` : `Rank ${rank[i]} of ${rank.length}${level() === "kv" ? ` ${noun}s` : ""}`;
}

function showDetail() {
  const { run, head: i } = view;
  const { query, kv, trials, caveat, details, binTrials, learned } = scoresOf(run);
  const { score, low, high, rank } = query;
  const head = run.units.query[i];
  const group = run.units.kv[head.group];
  const note = (...words) => element("p", { className: "note" }, ...words);
  const interval = caveat ? "" : ` [${figure(low[i])}, ${figure(high[i])}]`;
  const members = group.members.map((member) => nameOf(run.units.query[member]));
  const byGroup = level() === "kv";
  const ofGroup = [
    element("h3", {}, `KV group ${nameOf(group)}`),
    note(`${placeOf(kv.rank, head.group, "group")}. Its mean is ${figure(kv.score[head.group])}, over ${members.join(", ")}.`),
  ];
  const parts = [
    element("div", { id: "head-summary" },
      ...(byGroup ? ofGroup : []),
      element(byGroup ? "h4" : "h3", {}, `${byGroup ? "Its head" : "Head"} ${nameOf(head)}`),
      note(`${placeOf(rank, i, "head")}, in KV group ${nameOf(group)}. Score ${figure(score[i])}${interval} over ${trials} trials. ${caveat}`)),
  ];
  const [means, examples, exampleScores] = details?.[i] ?? [];
  if (means) parts.push(splitBars(means, binTrials));
  if (examples?.length) {
    parts.push(element("h4", {}, "Its best trials"), ...examples.map((e, n) => example(run.examples[e], exampleScores[n])));
  } else if (score[i] === 0) {
    parts.push(note("It scored 0, so it has no best trials."));
  } else if (details) {
    parts.push(note("To stay small, this page has the full view of the strongest heads only. The run folder has every trial's score."));
  } else if (!learned) {
    parts.push(note("This detector was scored on other trials than those listed in the run, so it has no view by trial."));
  }
  if (data.runs.length > 1) parts.unshift(text(run.label, "whose"));
  byId("head-detail").replaceChildren(...parts);
  markChosen();
}

function markChosen() {
  const unit = chosenUnit();
  for (const container of document.querySelectorAll(".map, #head-table tbody")) {
    const buttons = [...container.querySelectorAll("button")];
    const chosen = buttons.find((button) => button.run === view.run && button.unit === unit);
    for (const button of buttons) {
      (button.closest("tr") ?? button).classList.toggle("chosen", button === chosen);
      button.ariaCurrent = button === chosen ? "true" : null;
      button.tabIndex = button === (chosen ?? buttons[0]) ? 0 : -1;
    }
  }
  // The table and the card follow their own run's map.
  const maps = [...byId("maps").children];
  const own = maps.findIndex((map) => map.run === view.run);
  maps.forEach((map, i) => map.classList.toggle("later", i > own));
  maps.forEach((map, i) => map.classList.toggle("current", i === own));
  // On a phone, the card and the map do not fit on the screen together.
  const { score, rank } = scoresOf(view.run)[level()];
  const name = `${level() === "kv" ? "KV group" : "Head"} ${nameOf(view.run.units[level()][unit])}`;
  for (const readout of document.querySelectorAll(".readout")) {
    readout.textContent = readout.run === view.run ? `${name}: ${figure(score[unit])}, rank ${rank[unit]}` : "";
  }
}

// Scrolls the table alone, so that the page stays where it is.
function revealRow() {
  const box = byId("head-scroll");
  const [row, header] = [".chosen", "th"].map((part) => box.querySelector(part).getBoundingClientRect());
  box.scrollTop += Math.min(0, row.top - header.bottom) || Math.max(0, row.bottom - box.getBoundingClientRect().top - box.clientHeight);
}

function pick(picked, reveal = false) {
  const { run, unit } = picked;
  const { top } = picked.getBoundingClientRect();
  const { members } = run.units[level()][unit];
  const { rank } = scoresOf(run).query;
  const listed = [...byId("head-table").querySelectorAll("button")].some((button) => button.run === run && button.unit === unit);
  if (run !== view.run || !members.includes(view.head)) {
    view.head = members.reduce((best, i) => (rank[i] < rank[best] ? i : best));
  }
  view.run = run;
  byId("run").value = data.runs.indexOf(run);
  if (!listed) showTable();
  showDetail();
  revealRow();
  // If the table has moved to another run's map, the cell must stay under the finger.
  if (picked.matches(".cell")) scrollBy(0, picked.getBoundingClientRect().top - top);
  if (reveal) byId("head-summary").scrollIntoView({ block: "nearest" });
  const shown = { detector: byId("detector").value, run: data.runs.length > 1 ? byId("run").value : undefined };
  remember({ section: "heads", ...shown, head: nameOf(run.units.query[view.head]) });
}

function show() {
  const run = data.runs[byId("run").value];
  view.run = scoresOf(run) ? run : data.runs.find(scoresOf);
  // Until the reader picks a head, the view follows the best one.
  const same = view.run.units.query.findIndex((head) => nameOf(head) === choices.get("head"));
  view.head = same >= 0 ? same : scoresOf(view.run).query.rank.indexOf(1);
  data.runs.forEach((each, i) => (byId("run").options[i].disabled = !scoresOf(each)));
  byId("run").value = data.runs.indexOf(view.run);
  const { about } = scoresOf(view.run);
  byId("about").textContent = about && `${byId("detector").value}: ${about}`;
  showMaps();
  showTable();
  showDetail();
  revealRow();
}

const detectors = new Set(data.runs.flatMap((run) => [...run.detectors.keys()]));
byId("detector").append(...[...detectors].map((name) => new Option(name, name)));
byId("run").append(...data.runs.map(({ label }, i) => new Option(label, i)));
for (const id of ["detector", "grouping", "run"]) control(id, show);
byId("all-heads").onclick = () => {
  remember({ section: "heads", all: true });
  showTable();
  markChosen();
  // The button is now hidden, so move the focus to the first of the new rows.
  byId("head-table").tBodies[0].rows[FIRST_ROWS].querySelector("button").focus();
};
roving(byId("head-table"), (button, _, down) =>
  down && button.closest("tr")[down > 0 ? "nextElementSibling" : "previousElementSibling"]?.querySelector("button"));
for (const header of byId("head-table").querySelectorAll("th")) {
  header.onclick = () => {
    const { key } = header.dataset;
    const ascending = header.ariaSort ? header.ariaSort === "descending" : key === "rank" || key === "index";
    remember({ section: "heads", sort: key, order: ascending ? "ascending" : "descending" });
    showTable();
    markChosen();
    byId("head-scroll").scrollTop = 0;
  };
}
show();
