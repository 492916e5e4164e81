function showMetric() {
  for (const chart of document.querySelectorAll("[data-metric]")) {
    chart.hidden = chart.dataset.metric !== byId("metric").value;
  }
}

control("metric", showMetric);
showMetric();
