const FIRST_ROWS = 100;
const view = { run: data.runs[0], head: 0, sortKey: "rank", ascending: true, allRows: false };

for (const run of data.runs) {
  run.heads = run.queryHeads.flatMap((count, layer) =>
    Array.from({ length: count }, (_, head) => ({
      layer,
      head,
      name: `${layer}-${head}`,
      group: Math.floor(head / (count / run.kvHeads[layer])),
    })));
}

const scoresOf = (run) => run.detectors[byId("detector").value];

// The cells of a heat map. Each lists the heads that it stands for.
function mapCells(run, byGroup) {
  const cells = new Map();
  run.heads.forEach(({ layer, head, group }, index) => {
    const row = byGroup ? group : head;
    const key = `${layer}-${row}`;
    if (!cells.has(key)) cells.set(key, { layer, row, members: [] });
    cells.get(key).members.push(index);
  });
  const { score } = scoresOf(run);
  const mean = (members) => members.reduce((sum, i) => sum + score[i], 0) / members.length;
  return [...cells.values()].map((cell) => ({ ...cell, value: mean(cell.members) }));
}

function placed(className, area, ...children) {
  const node = element("div", { className }, ...children);
  node.style.gridArea = area;
  return node;
}

function ticks(count, most) {
  const step = [1, 2, 4, 8, 16].find((step) => count / step <= most) ?? 32;
  return Array.from({ length: Math.ceil(count / step) }, (_, i) => i * step);
}

function heatMap(run) {
  const byGroup = byId("grouping").value === "kv";
  const cells = mapCells(run, byGroup);
  const layers = run.queryHeads.length;
  const rows = Math.max(...(byGroup ? run.kvHeads : run.queryHeads));
  const end = peak(cells.map(({ value }) => value));
  const map = element("div", { className: Math.max(layers, rows) > 48 ? "map dense" : "map" });
  const height = Math.round(Math.min(26, Math.max(5, (data.runs.length > 1 ? 200 : 290) / rows)));
  map.style.gridTemplate = `repeat(${rows}, ${height}px) 16px auto / 16px 20px repeat(${layers}, minmax(0, 1fr))`;
  for (const { layer, row, members, value } of cells) {
    const cell = placed("cell", `${row + 1} / ${layer + 3}`);
    cell.style.background = shade(value / end, "var(--card)");
    cell.title = `${byGroup ? `layer ${layer}, KV group ${row}` : `head ${layer}-${row}`}: ${figure(value)}`;
    cell.shows = () => run === view.run && members.includes(view.head);
    const { rank } = scoresOf(run);
    cell.onclick = () => choose(run, members.reduce((best, i) => (rank[i] < rank[best] ? i : best)));
    map.append(cell);
  }
  map.append(
    ...ticks(rows, 8).map((row) => placed("tick", `${row + 1} / 2`, row)),
    ...ticks(layers, 10).map((layer) => placed("tick", `${rows + 1} / ${layer + 3}`, layer)),
    placed("axis down", `1 / 1 / ${rows + 1}`, byGroup ? "KV group" : "head"),
    placed("axis", `${rows + 2} / 3 / auto / -1`, "layer"));
  return [map, element("div", { className: "scale" }, figure(-end), element("i"), figure(end))];
}

function showMaps() {
  byId("maps").replaceChildren(...data.runs.filter(scoresOf).map((run) => {
    const title = data.runs.length > 1 ? [element("h3", {}, text(run.label))] : [];
    return element("div", {}, ...title, ...heatMap(run));
  }));
}

function showTable() {
  const { run, sortKey, ascending, allRows } = view;
  const scores = scoresOf(run);
  const key = (i) => (sortKey === "index" ? i : scores[sortKey][i]);
  // Rounded scores can tie, and then the exact rank decides.
  const order = [...run.heads.keys()].sort((a, b) => key(a) - key(b) || scores.rank[b] - scores.rank[a]);
  if (!ascending) order.reverse();
  const rows = order.slice(0, allRows ? undefined : FIRST_ROWS).map((i) => {
    const numbers = [scores.score[i], scores.low[i], scores.high[i]].map(figure);
    const cells = [scores.rank[i], element("button", {}, run.heads[i].name), ...numbers];
    const row = element("tr", {}, ...cells.map((cell) => element("td", { className: "number" }, cell)));
    row.shows = () => i === view.head;
    row.onclick = () => choose(run, i);
    return row;
  });
  const table = byId("head-table");
  table.tBodies[0].replaceChildren(...rows);
  for (const header of table.querySelectorAll("th")) {
    header.ariaSort = header.dataset.key !== sortKey ? null : ascending ? "ascending" : "descending";
  }
  byId("all-heads").hidden = rows.length === order.length;
  byId("all-heads").textContent = `Show all ${order.length} heads`;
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

function showDetail() {
  const { run, head: i } = view;
  const { score, low, high, rank, trials, details, binTrials } = scoresOf(run);
  const note = (words) => element("p", { className: "note" }, words);
  const parts = [
    element("h3", {}, `Head ${run.heads[i].name}`),
    note(`Rank ${rank[i]} of ${rank.length}, in KV group ${run.heads[i].group}. ` +
      `Score ${figure(score[i])} [${figure(low[i])}, ${figure(high[i])}] over ${trials} trials.`),
  ];
  const [means, examples, exampleScores] = details?.[i] ?? [];
  if (means) parts.push(splitBars(means, binTrials));
  if (examples?.length) {
    parts.push(element("h4", {}, "Its best trials"), ...examples.map((e, n) => example(run.examples[e], exampleScores[n])));
  } else if (details) {
    parts.push(note("To stay small, this page has the full view of the strongest heads only. The run folder has every trial's score."));
  } else {
    parts.push(note("This detector was scored on other trials than those listed in the run, so it has no view by trial."));
  }
  byId("head-detail").replaceChildren(...parts);
  markChosen();
}

function markChosen() {
  for (const node of document.querySelectorAll(".cell, #head-table tbody tr")) {
    node.classList.toggle("chosen", node.shows());
  }
}

function choose(run, head = scoresOf(run).rank.indexOf(1), redraw = run !== view.run) {
  Object.assign(view, { run, head });
  byId("run").value = data.runs.indexOf(run);
  if (redraw) showTable();
  showDetail();
}

function showDetector() {
  data.runs.forEach((run, i) => (byId("run").options[i].disabled = !scoresOf(run)));
  showMaps();
  choose(scoresOf(view.run) ? view.run : data.runs.find(scoresOf), undefined, true);
}

const detectors = new Set(data.runs.flatMap((run) => Object.keys(run.detectors)));
byId("detector").append(...[...detectors].map((name) => new Option(name, name)));
byId("run").append(...data.runs.map(({ label }, i) => new Option(label, i)));
byId("detector").onchange = showDetector;
byId("run").onchange = () => choose(data.runs[byId("run").value]);
byId("grouping").onchange = () => {
  showMaps();
  markChosen();
};
byId("all-heads").onclick = () => {
  view.allRows = true;
  choose(view.run, view.head, true);
};
for (const header of byId("head-table").querySelectorAll("th")) {
  header.onclick = () => {
    const { key } = header.dataset;
    view.ascending = key === view.sortKey ? !view.ascending : key === "rank" || key === "index";
    view.sortKey = key;
    choose(view.run, view.head, true);
    byId("head-scroll").scrollTop = 0;
  };
}
showDetector();
