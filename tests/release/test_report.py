"""`report.html`, as headless Chromium lays it out."""

import html
import json
import re
import shutil
import subprocess

import jsonschema
import pytest

from planforge.cli.display import print_summary
from planforge.runtime.verify import verify
from support import faulty, graphs, programs
from support.manifests import schema
from support.projects import Project

TENSOR, NODE = "<img src=x>", "<b>first</b> & <script>"
# The report has no script, so a page around it takes the measurements.
PROBE = """<!doctype html><body><script>
const found = [];
for (const width of [1200, 400]) {
  const frame = Object.assign(document.createElement("iframe"), {src: "report.html", width});
  frame.onload = () => {
    const page = frame.contentDocument, all = query => [...page.querySelectorAll(query)];
    const inside = dot => {
      const a = dot.getBoundingClientRect(), b = dot.closest("svg").getBoundingClientRect();
      return a.width > 3 && a.left >= b.left && a.right <= b.right && a.top >= b.top
        && a.bottom <= b.bottom;
    };
    const dots = id => all(`#${id} [role=img] circle`).filter(inside).map(dot => (
      {kind: dot.classList[0], title: dot.textContent, ...dot.getBoundingClientRect().toJSON()}));
    found.push({
      width,
      text: Object.fromEntries(all("section").map(s => [s.id, s.innerText])),
      foreign: all("script, img, link, iframe, object, [src], [href]").length,
      fetched: frame.contentWindow.performance.getEntriesByType("resource").length,
      overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
      scatter: dots("trade-off"),
      progress: dots("progress"),
    });
    document.querySelector("pre").textContent = JSON.stringify(found);
  };
  document.body.append(frame);
}
</script><pre></pre>"""


def browse(release, folder):
    """What the page shows on a desk, and on a phone."""
    shutil.copyfile(release / "report.html", folder / "report.html")
    (folder / "probe.html").write_text(PROBE)
    options = [
        *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
        *("--disable-background-networking", "--disable-component-update", "--no-first-run"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"),
        f"--user-data-dir={folder / 'profile'}",
    ]
    arguments = [
        programs.require("chromium"),
        *options,
        "--dump-dom",
        (folder / "probe.html").as_uri(),
    ]
    dom = subprocess.run(arguments, capture_output=True, text=True, timeout=180, check=True).stdout
    found = json.loads(html.unescape(re.search(r"<pre>(.*)</pre>", dom, re.S)[1]))
    return sorted(found, key=lambda page: -page["width"])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("report"), graphs.rename(graphs.mlp(), {"y": TENSOR})
    model.graph.node[0].name = NODE
    rules = [
        {"when": {"precision": "fp16"}, "latency": 0.5},
        {"when": {"replay": "on"}, "latency": 0.8},
        {"when": {"spinning": "off"}, "output": "scaled"},
        {"when": {"prepacking": "off"}, "build": "segfault"},
    ]
    python = faulty.interpreter(folder / "worker", rules)
    overrides = [f"backend.python={python}", "precision=fp16", "tune.budget.trials=8"]
    project = Project(folder / "project", model, overrides=[*overrides, "tune.search=fast"])
    knobs = {"replay": ["off", "on"], "spinning": ["on", "off"], "prepacking": ["on", "off"]}
    project.write("conf/space/quick.yaml", {"knobs": knobs})
    return project.build()


@pytest.mark.extended
def test_a_search_is_told_in_full(built, tmp_path):
    page, phone = browse(built.release, tmp_path)
    text, timed = page["text"], [trial for trial in built.trials if trial["latency_ms"]]
    assert next(iter(text)) == "verdict"
    assert "passed every gate, 2.50x as fast as the default" in text["verdict"]
    assert len(page["scatter"]) == len(page["progress"]) == len(phone["scatter"]) == len(timed)
    dots = {dot["kind"]: dot for dot in page["scatter"]}
    assert dots["released"]["y"] == max(dot["y"] for dot in page["scatter"])
    assert dots["inaccurate"]["x"] == max(dot["x"] for dot in page["scatter"])
    assert re.search(
        r"precision=fp16\s+2.00x.*replay=on\s+1.25x.*cost accuracy", text["knobs"], re.S
    )
    assert "SIGSEGV" in text["failures"]
    assert f"relative of '{TENSOR}'" in text["failures"]
    assert re.search(rf"{NODE}.*fp16\s+[\d.]+%\s+[\d.]+%", text["precision"], re.S)
    default, released = text["layers"].split("Released engine")
    assert all(re.search(r"\d+ layers, \d+ of them fused", side) for side in (default, released))
    assert NODE in default
    assert TENSOR in text["gates"]
    for view in (page, phone):
        assert (view["foreign"], view["fetched"], view["overflow"]) == (0, 0, False)


@pytest.mark.extended
def test_a_replay_says_what_it_reached_and_claims_no_speedup(built, tmp_path, capsys):
    project = built.copy(tmp_path / "project")
    shutil.copytree(project.release, project.folder / "earlier")
    project.set({"tune.search": "replay", "tune.from": "earlier"})
    project.build(["compose", "tune", "validate", "serialize"])
    jsonschema.validate(project.manifest, schema())
    capsys.readouterr()
    print_summary(verify(project.release), project.release)
    terminal, text = capsys.readouterr().out, browse(project.release, tmp_path)[0]["text"]
    for shown in (terminal, text["verdict"]):
        assert "the replay passed: the same bytes" in shown
        assert "not built, as there was no search" in shown
        assert "precision=fp16 replay=on" in shown
        assert not re.search(r"\dx\b", shown)
    assert list(text) == ["verdict", "precision", "layers", "gates", "trials"]
