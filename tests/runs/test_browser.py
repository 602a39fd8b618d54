"""The pages as a real browser lays them out, on a phone and on a desk."""

import html
import json
import re
import shutil
import subprocess

import pytest

from fedpriv.runs.comparison import Comparison
from fedpriv.runs.report import write_report
from tests.runs.examples import LABELS, example_grid, example_result

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="no chromium on the PATH")

WIDTHS = (340, 1280)

# The pages allow no script, so an outer page measures them, each in a frame of a given width.
MEASURE = """<pre id="found"></pre><script>
const framed = () => [...document.querySelectorAll("iframe")];
onload = () => found.textContent = JSON.stringify(framed().map(f => {
  const page = f.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const box = element => element.getBoundingClientRect();
  return {
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    images: all("img").map(image => [image.naturalWidth, box(image).width, box(image).top]),
    smallestFont: Math.min(...all("main *").map(e => parseFloat(getComputedStyle(e).fontSize))),
    fetched: f.contentWindow.performance.getEntriesByType("resource").length,
    planted: all("script, u, tbody b").length,
    classes: all("#classes tbody th").map(cell => cell.textContent),
    bars: all(".bar").map(bar => [...bar.children].reduce((sum, e) => sum + box(e).width, 0)),
    text: page.body.innerText,
  };
}));
</script>"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    pages = {
        "report": write_report(example_result(folder / "one")),
        "comparison": Comparison(example_grid(folder / "grid")).save(folder / "all.html")[0],
    }
    views = [(name, width) for name in pages for width in WIDTHS]
    frames = [
        f'<iframe width="{width}" srcdoc="{html.escape(pages[name].read_text("utf-8"))}"></iframe>'
        for name, width in views
    ]
    outer = folder / "outer.html"
    outer.write_text(f'<meta charset="utf-8">{"".join(frames)}{MEASURE}', "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    command = [BROWSER, *flags, f"--user-data-dir={folder / 'profile'}", outer.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    found = json.loads(html.unescape(re.search(r'<pre id="found">(.*?)</pre>', dom, re.S)[1]))
    return dict(zip(views, found, strict=True))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("name", "charts"), [("report", 4), ("comparison", 1)])
def test_a_page_fits_the_window_draws_its_charts_and_fetches_nothing(seen, name, charts, width):
    page = seen[name, width]
    assert (page["overflow"], page["fetched"], len(page["images"])) == (0, 0, charts)
    assert all(natural > 0 and 280 <= shown <= width for natural, shown, _ in page["images"])
    assert page["smallestFont"] >= 12


def test_charts_are_stacked_on_a_phone_and_side_by_side_on_a_desk(seen):
    rows = [len({top for _, _, top in seen["report", width]["images"]}) for width in WIDTHS]
    assert rows == [4, 2]


def test_markup_in_labels_and_settings_stays_text(seen):
    page = seen["report", WIDTHS[0]]
    assert (page["classes"], page["planted"]) == (LABELS, 0)
    assert "</title><script>alert(1)</script>.csv" in page["text"]
    assert "<u>tickets</u>" in page["text"]


def test_a_clients_bar_is_as_long_as_it_has_rows(seen):
    first, second, third = seen["report", WIDTHS[1]]["bars"]
    assert (second / first, third / first) == pytest.approx((10 / 60, 1), abs=0.01)
