"""Remake report.png from a report: python docs/images/make_report_image.py RUN/report.html"""

import io
import shutil
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

# The verdicts, with the heat map and the first ablation figure side by side under them.
EXCERPT = """() => {
  const part = (selector) => document.querySelector(selector);
  const row = document.createElement("div");
  row.style = "display: grid; grid-template-columns: 1fr 400px; gap: 36px; margin-top: 22px";
  const map = document.createElement("figure");
  map.innerHTML = "<figcaption style='margin-bottom: 10px'>LOCOS score of each head</figcaption>";
  map.append(part("#maps"));
  part("#rq1-accuracy .panel").style.width = "400px";
  row.append(map, part("#rq1-accuracy"));
  part("main").append(row);
  for (const unwanted of [".glossary", "nav", ".readout"]) part(unwanted).remove();
  part("main").style.paddingBottom = "24px";
  part("main").replaceChildren(part("header"), part(".summary"), row);
}"""

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1160, "height": 900}, device_scale_factor=1.25)
    page.goto(Path(sys.argv[1]).resolve().as_uri())
    page.evaluate(EXCERPT)
    shot = Image.open(io.BytesIO(page.locator("main").screenshot()))
shot.convert("RGB").save(Path(__file__).with_name("report.png"), optimize=True)
