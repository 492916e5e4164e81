byId("metric").addEventListener("change", ({ target }) => {
  for (const chart of document.querySelectorAll("[data-metric]")) {
    chart.hidden = chart.dataset.metric !== target.value;
  }
});
