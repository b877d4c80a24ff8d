import html
import json
import re
import shutil
import subprocess

import pytest

from kernelry_conformance import BackendResult, Failure, KernelResult, Report
from kernelry_conformance.page import render_page

MARKUP = '</pre></td><script>document.title = "taken"</script><img src=x> $rows "'

# Uses the filters as a person would, and leaves what was visible each time in the page.
DRIVER = """<script>
const seen = [];
for (const [part, status] of [["", ""], ["SQ", ""], ["", "failed"], ["a", "fallback"]]) {
  document.getElementById("name").value = part;
  const menu = document.getElementById("status");
  menu.value = status;
  menu.dispatchEvent(new Event("change", {bubbles: true}));
  const visible = [...document.querySelectorAll("tbody tr")].filter((row) => row.offsetHeight);
  seen.push(visible.map((row) => row.cells[0].textContent));
}
document.body.dataset.seen = JSON.stringify(seen);
</script>"""


def kernels(**statuses):
    return {name: KernelResult(name, status, {status: 1}) for name, status in statuses.items()}


@pytest.fixture
def page():
    failure = Failure(MARKUP, MARKUP, MARKUP, MARKUP)
    failed = {MARKUP: KernelResult(MARKUP, "failed", failures=[failure], note=MARKUP)}
    backends = [
        BackendResult("cpu", "host", kernels(Add="native", Sqrt="native", Square="native")),
        BackendResult(MARKUP, MARKUP, kernels(Add="fallback", Sqrt="portable") | failed),
    ]
    return render_page(Report({each.name: each for each in backends}, 0, False, [MARKUP]))


def test_text_stays_text_and_nothing_is_fetched(page):
    assert page.count("<script") == 1
    assert re.findall(r"<\w[^>]*\b(?:src|href)=([^>]*)", page) == ['"data:,"']


def test_the_filters_work_in_a_browser(page, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if browser is None:
        pytest.skip("neither chromium nor google-chrome is installed")
    file = tmp_path / "report.html"
    file.write_text(page.replace("</body>", DRIVER + "</body>"), encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path / 'user'}"]
    command = [browser, *flags, "--disable-background-networking", "--dump-dom", file.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r'data-seen="([^"]*)"', shown)[1]))
    assert seen == [["Add", "Sqrt", "Square", MARKUP], ["Sqrt", "Square"], [MARKUP], ["Add"]]
    assert "<title>kernelry conformance: failed</title>" in shown
