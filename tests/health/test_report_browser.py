"""Opens the report in Chromium, wide and narrow, with hostile text wherever a run can put some."""

import html
import json
import re
import shutil
from itertools import pairwise

import pytest
from playwright.sync_api import sync_playwright

from grpo_cli.report.command import report
from health.histories import append_rows, noisy_rows, write_folder, write_score

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed (apt-get install chromium)"),
]

WIDE, NARROW = 1280, 360
OFFLINE = ["--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
MARKUP = (
    '</pre></li></title></svg>"><script>window.ran = 1</script>'
    '<img src=absent.png onerror="window.ran = 1"><link rel=stylesheet href=absent.css>&amp;'
)
LONG_WORD = "W" * 400
HOSTILE = f"{MARKUP} {LONG_WORD} \u202edesrever \x00\x1b[31m"
AS_SHOWN = f"{MARKUP} {LONG_WORD} \ufffddesrever \ufffd\ufffd[31m"


def hostile_run(folder, number):
    rows = [row | {f"rewards/{HOSTILE}/mean": 1} for row in noisy_rows(20, seed=number)]
    write_folder(folder, rows, dataset={"systemPrompt": f"{number}{HOSTILE}"})
    write_score(folder, 0, 0.4)
    stored = json.loads((folder / "spec.json").read_text())
    (folder / "spec.json").write_text(json.dumps(stored | {"metadata": {"name": f"{number}{HOSTILE}"}}))
    group = {"step": 20, "group": 0, "source": HOSTILE, "prompt": HOSTILE, "ending": HOSTILE}
    samples = [
        group | {"completion": f"\n{total}{HOSTILE}", "rewards": {HOSTILE: total}, "total": total}
        for total in (1, 3, 0, 2)
    ]
    append_rows(folder / "samples.jsonl", samples)
    return str(folder)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """By the number of runs. One names the page, and five turn the comparison on its side."""
    folder = tmp_path_factory.mktemp("hostile")
    runs = [hostile_run(folder / str(number), number) for number in range(5)]
    files = {count: folder / f"{count}.html" for count in (1, 2, 5)}
    for count, file in files.items():
        report(runs[:count], file)
    return files


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture(scope="module")
def tab(browser):
    """It ignores the page's content security policy, so that escaping has to hold alone."""
    return browser.new_page(offline=True, bypass_csp=True)


def show(tab, file, width):
    """Opens the page and all that is folded."""
    tab.set_viewport_size({"width": width, "height": 800})
    tab.goto(file.as_uri())
    tab.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")


def faults_of(tab, file, width):
    requested = []

    def note(request):
        requested.append(request.url)

    tab.on("request", note)
    show(tab, file, width)
    group = tab.locator("article").first
    texts = group.locator("pre").all_text_contents()
    boxes = group.locator(".completion").evaluate_all(
        "all => all.map(e => e.getBoundingClientRect().toJSON())"
    )
    is_row = all(a["top"] == b["top"] and a["right"] <= b["left"] for a, b in pairwise(boxes))
    is_stack = all(a["left"] == b["left"] and a["bottom"] <= b["top"] for a, b in pairwise(boxes))
    found = {
        "script": tab.evaluate("window.ran"),
        "request": requested != [file.as_uri()],
        "text": texts != [AS_SHOWN, *(f"\n{total}{AS_SHOWN}" for total in (3, 2, 1, 0))],
        "names": group.locator(".badge").all_text_contents() != [f"{AS_SHOWN} {n}" for n in (3, 2, 1, 0)]
        or tab.locator(".run").first.text_content() != f"0{AS_SHOWN}",
        "sideways": tab.evaluate(
            "document.documentElement.scrollWidth > document.documentElement.clientWidth"
        ),
        "layout": len(boxes) != 4 or not (is_row if width == WIDE else is_stack),
    }
    tab.remove_listener("request", note)
    return {fault for fault, is_found in found.items() if is_found}


def altered(file, folder, change):
    (copy := folder / file.name).write_text(change(file.read_text()))
    return copy


def styled(css):
    return lambda text: text.replace("</style>", f"{css}</style>")


def unescaped_in_completions(text):
    before, mark, after = text.partition('id="completions"')
    return before + mark + html.unescape(after)


@pytest.mark.parametrize("width", [WIDE, NARROW])
@pytest.mark.parametrize("runs", [1, 2, 5])
def test_hostile_text_is_only_text_and_the_layout_holds(tab, pages, runs, width):
    assert faults_of(tab, pages[runs], width) == set()


@pytest.mark.parametrize(
    ("change", "width", "faults"),
    [
        (unescaped_in_completions, WIDE, {"script", "request", "text", "names"}),
        (lambda text: re.sub("\ufffd(?=desrever)", "\u202e", text), WIDE, {"text", "names"}),
        (styled(".completions { display: block }"), WIDE, {"layout"}),
        (styled(".completions { grid-template-columns: repeat(4, 250px) }"), NARROW, {"layout", "sideways"}),
    ],
    ids=["unescaped", "override", "always stacked", "never stacked"],
)
def test_faults_are_noticed_on_a_page_that_has_them(tab, pages, tmp_path, change, width, faults):
    assert faults <= faults_of(tab, altered(pages[1], tmp_path, change), width)


def test_policy_stops_scripts_where_escaping_has_failed(browser, pages, tmp_path):
    file = altered(pages[1], tmp_path, unescaped_in_completions)
    show(tab := browser.new_page(offline=True), file, WIDE)
    assert (tab.locator("script").count() > 0, tab.evaluate("window.ran")) == (True, None)
