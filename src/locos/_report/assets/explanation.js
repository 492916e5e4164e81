// Text must stay legible on the strongest shade.
const STRONGEST = 0.7;
let token = "all";

const sides = ["phi", "attention"].map((id) => {
  const bytes = Uint8Array.from(atob(data[id].levels), (character) => character.charCodeAt(0));
  return { id, scales: data[id].scales, levels: new DataView(bytes.buffer), spans: [...byId(id).children] };
});

const chosen = (choice, items) => (choice === "all" ? [...items.keys()] : [Number(choice)]);

function values({ id, scales, levels, spans }) {
  const sums = new Float64Array(spans.length);
  let rows = 0;
  for (const head of chosen(byId("head").value, scales)) {
    for (const step of chosen(token, scales[head])) {
      const start = (head * scales[head].length + step) * spans.length;
      for (let i = 0; i < sums.length; i++) sums[i] += scales[head][step] * levels.getInt16(2 * (start + i), true);
      rows++;
    }
  }
  return id === "attention" ? sums.map((sum) => sum / (rows || 1)) : sums;
}

function paint() {
  for (const side of sides) {
    const shown = values(side);
    const end = peak(shown);
    side.spans.forEach((span, i) => {
      span.style.background = shade((STRONGEST * shown[i]) / end, "transparent");
      span.title = figure(shown[i]);
    });
    byId(`${side.id}-scale`).replaceChildren(figure(side.id === "phi" ? -end : 0), element("i"), figure(end));
    // In a long context, each side shows its own source: the named sentence, or the strongest token.
    const whole = token === "all" && byId("head").value === "all";
    const box = byId(side.id);
    const source = whole ? box.querySelector(".source") : side.spans[shown.indexOf(shown.reduce((a, b) => Math.max(a, b), -Infinity))];
    if (source) box.scrollTop = source.offsetTop - box.clientHeight / 3;
  }
}

const buttons = [...byId("tokens").querySelectorAll("button")];
for (const button of buttons) {
  button.onclick = () => {
    token = button.value;
    for (const other of buttons) other.ariaPressed = String(other === button);
    paint();
  };
}
byId("head").onchange = paint;
paint();
