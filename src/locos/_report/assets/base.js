const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// Strings among the children become text nodes, so no text from a run is ever read as markup.
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const text = (content, className = "") => element("div", { className: `text ${className}` }, content);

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
