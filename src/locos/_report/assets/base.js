const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Strings among the children become text nodes, so no text from a run is ever read as markup.
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const text = (content, className = "") => element("div", { className: `text ${className}` }, content);

// On a page of several runs, the head of a table says whose it is.
const nameRun = (table, label) => table.querySelector(".whose bdi")?.replaceChildren(label);

function figure(value) {
  if (value === null) return "n/a";
  if (value === 0) return "0";
  const digits = Math.abs(value) < 0.001 ? value.toExponential(2) : value.toPrecision(3);
  return digits.replace(/^-/, "−");
}

const peak = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value ?? 0)), 0);

// A colour on the diverging scale, for a share from -1 to 1.
function shade(share, middle) {
  const end = share < 0 ? "--negative" : "--positive";
  return `color-mix(in srgb, var(${end}) ${(100 * Math.abs(share || 0)).toFixed(1)}%, ${middle})`;
}

// The state of the controls is kept in the URL, as in #section=heads&head=9-4.
const inAddress = () => new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");
const choices = inAddress();

function remember(changes) {
  for (const [name, value] of Object.entries(changes)) {
    if (value === undefined) choices.delete(name);
    else choices.set(name, value);
  }
  // A notebook's iframe has no URL of its own.
  if (location.protocol !== "about:") history.replaceState(null, "", `#${choices}`);
}

// Sets a menu or a checkbox from the URL, and writes its changes back there.
function control(id, show) {
  const node = byId(id);
  if (!node.options) node.checked = choices.get(id) === "true";
  else if ([...node.options].some(({ value }) => value === choices.get(id))) node.value = choices.get(id);
  node.onchange = () => {
    show();
    remember({ section: node.closest("section")?.id, [id]: node.options ? node.value : node.checked });
  };
}

addEventListener("hashchange", () => {
  if (location.hash.includes("=")) {
    const asked = inAddress();
    const differs = (name) => name !== "section" && asked.get(name) !== choices.get(name);
    if ([...asked.keys(), ...choices.keys()].some(differs)) location.reload();
  } else if (choices.size) {
    // Following a link to a section has replaced the state in the URL.
    remember({ section: location.hash.slice(1) || undefined });
  }
});
addEventListener("load", () => byId(choices.get("section"))?.scrollIntoView());
