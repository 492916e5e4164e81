// Text must stay legible on the strongest shade.
const STRONGEST = 0.7;
const buttons = [...byId("tokens").querySelectorAll("button")];
const sides = ["phi", "attention"].map((id) => ({ id, box: byId(id), spans: [...byId(id).children], shown: new Map() }));
// 0 stands for all the words, as it does for all the heads.
let word = buttons[choices.get("word")] ? Number(choices.get("word")) : 0;

// By the token's place. A long text has only its strongest tokens.
function values(id, head) {
  const bytes = new DataView(Uint8Array.from(atob(data[id][head][word]), (character) => character.charCodeAt(0)).buffer);
  const tokens = word ? data.tokens[word - 1] : data.tokens.reduce((a, b) => a + b, 0);
  const rows = id === "attention" ? tokens * (head ? 1 : data[id].length - 1) : 1;
  const found = new Map();
  for (let at = 0; at < bytes.byteLength; at += 8) found.set(bytes.getUint32(at, true), bytes.getFloat32(at + 4, true) / (rows || 1));
  return found;
}

function read(side, place) {
  const { id, box, spans, shown } = side;
  if (!spans[place]) return;
  box.querySelector(".chosen")?.classList.remove("chosen");
  spans[place].classList.add("chosen");
  side.place = place;
  const least = [...shown.values()].reduce((a, b) => Math.min(a, Math.abs(b)), Infinity);
  const value = shown.has(place) ? figure(shown.get(place)) : `within ±${figure(least)}`;
  byId(`${id}-value`).replaceChildren(element("b", {}, value), " for ", element("bdi", {}, `“${spans[place].textContent}”`));
}

function paint() {
  const head = byId("head").selectedIndex;
  buttons.forEach((button, i) => (button.ariaPressed = String(i === word)));
  for (const side of sides) {
    const { id, box, spans } = side;
    for (const place of side.shown.keys()) spans[place].style.background = spans[place].title = "";
    const shown = (side.shown = values(id, head));
    const end = peak([...shown.values()]);
    let strongest;
    for (const [place, value] of shown) {
      spans[place].title = figure(value);
      // Shading what nobody could see would slow a long text down.
      if (Math.abs(value) > end / 100) spans[place].style.background = shade((STRONGEST * value) / end, "transparent");
      if (!(value <= shown.get(strongest))) strongest = place;
    }
    byId(`${id}-scale`).replaceChildren(figure(id === "phi" ? -end : 0), element("i"), figure(end));
    // In a long context, each side shows its own source: the named sentence, or the strongest token.
    const source = head || word ? spans[strongest] : box.querySelector(".source");
    read(side, spans.indexOf(source));
    if (source) box.scrollTop = source.offsetTop - box.clientHeight / 3;
  }
}

for (const side of sides) {
  side.box.onclick = ({ target }) => read(side, side.spans.indexOf(target));
  side.box.onkeydown = (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!step || event.altKey) return;
    event.preventDefault();
    read(side, (side.place ?? 0) + step);
    side.spans[side.place]?.scrollIntoView({ block: "nearest" });
  };
}
buttons.forEach((button, i) => {
  button.onclick = () => {
    word = i;
    paint();
    remember({ word });
  };
});
control("head", paint);
paint();
byId("tokens").scrollTop = buttons[word].offsetTop - 3;
