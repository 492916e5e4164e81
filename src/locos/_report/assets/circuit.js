for (const circuit of document.querySelectorAll(".circuit")) {
  const menu = circuit.querySelector("select");
  const each = (selector, action) => circuit.querySelectorAll(selector).forEach(action);

  // All the arrows stay bright until the reader chooses a head.
  function showSender(isChosen = true) {
    each("[data-sender]", (card) => (card.hidden = card.dataset.sender !== menu.value));
    each("[data-head]", (node) => (node.ariaPressed = node.dataset.head === menu.value));
    each("[data-heads]", ({ classList, dataset }) => classList.toggle("faint", isChosen && !dataset.heads.split(" ").includes(menu.value)));
  }

  each("[data-head]", (node) => {
    Object.assign(node, { role: "button", tabIndex: 0, ariaLabel: `head ${node.dataset.head}` });
    node.onclick = node.onkeydown = (event) => {
      if (event.key && !["Enter", " "].includes(event.key)) return;
      event.preventDefault();
      menu.value = node.dataset.head;
      menu.onchange();
    };
  });
  control(menu.id, showSender);
  showSender(choices.has(menu.id));
}
