"""Results files, and the report."""

import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from parameterized import parameterized

from trainspec.cli import main
from trainspec.harness.results import CaseResult, Results
from trainspec.report.matrix import report_page
from trainspec.report.plot import plot_svg
from trainspec.report.summary import markdown_table

NAN = float("nan")
REQUIREMENTS = {
    "CLIP-001": {"level": "core", "statement": "Gradients are clipped."},
    "CLIP-003": {"level": "safety", "statement": "Repeated rows clip as dense."},
    "STEP-001": {"level": "core", "statement": "Optimizers follow their formulas."},
}


def good():
    cases = [CaseResult("CLIP-001", "a", "passed"), CaseResult("STEP-001", "", "passed")]
    return Results("good", versions={"python": "3.12.1", "torch": "2.13.0"}, requirements=REQUIREMENTS, cases=cases)


def bad(text="bad"):
    course = {"steps": [1, 2, 3], "expected": [1.0, 2.0, 3.0], "actual": [1.0, 2.5, None]}
    divergence = {"step": 2, "variable": text, "entry": [0, 1], **course}
    cases = [
        CaseResult("CLIP-001", "a", "passed"),
        CaseResult("CLIP-001", text, "failed", "failed", f"message {text}", "", f"rerun {text}", divergence),
        CaseResult("CLIP-003", "", "known deviation", "errored", text, f"reason {text}"),
        CaseResult("STEP-001", "", "unsupported", message=text),
    ]
    return Results(text, text, {text: text}, REQUIREMENTS, cases, [f"problem {text}"])


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.structure, self.text = [], []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.structure.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text.append(data)


def test_results_survive_their_file(tmp_path):
    results = bad()
    results.cases[1].divergence["actual"][2] = NAN
    results.write(tmp_path / "r.json")
    assert Results.read(tmp_path / "r.json") == bad()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_that_windows_saved_again(tmp_path, encoding):
    path = tmp_path / "r.json"
    good().write(path)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert Results.read(path) == good()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "is truncated"),
        (lambda text: "", "is truncated"),
        (lambda text: "[1, 2]", "is not a results file"),
        (lambda text: '{"version": 1, "name": "package"}', "is not a results file"),
        (
            lambda text: text.replace('"version": 1', '"version": 3'),
            "format version 3, and this trainspec reads up to 2",
        ),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "damaged: version is '1'"),
        (lambda text: text.replace('"cases"', '"tests"'), "damaged: cases is missing"),
        (lambda text: text.replace('"passed"', '"fine"'), "damaged: cases/0/outcome is 'fine'"),
        (lambda text: text.replace('"safety"', "[]"), "damaged: requirements/CLIP-003/level"),
        (lambda text: text.replace('"STEP-001": ', '"STEP-002": '), "not among the requirements"),
        (lambda text: text.replace("2.5", '"2.5"'), "damaged: cases/1/divergence/actual/1"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, capsys, damage, message):
    path = tmp_path / "r.json"
    bad().write(path)
    path.write_text(damage(path.read_text()))
    assert main(["report", str(path), "--html", str(tmp_path / "r.html")]) == 2
    out, error = capsys.readouterr()
    assert message in error and str(path) in error and error.count("\n") == 1
    assert not out and not (tmp_path / "r.html").exists()


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    good().write(tmp_path / "good.json")
    bad().write(tmp_path / "bad.json")
    assert main(["report", "good.json", "bad.json", "--html", "site/index.html"]) == 1
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| good | python 3.12.1, torch 2.13.0 | cpu | PASS | 2 passed | none | 2 of 2 |",
        "| bad | bad bad | bad | FAIL | 1 passed, 1 failed, 1 unsupported | 1 known deviation | 2 of 3 |",
    ]
    assert (tmp_path / "site/index.html").read_text(encoding="utf-8") == report_page([good(), bad()])
    assert main(["report", "good.json"]) == 0
    assert main(["report", "absent.json"]) == 2
    assert main(["report", "good.json", "--html", "good.json"]) == 2
    assert json.loads((tmp_path / "good.json").read_text())["target"] == "good"


def test_results_with_no_case_are_no_pass():
    assert "FAIL" in markdown_table([Results("empty")])


def test_the_page_shows_a_failure_in_full_and_loads_nothing():
    parsed = Parsed(report_page([good(), bad()]))
    shown = {"CLIP", "STEP", "✗ 1/2", "≠ 1", "message bad", "rerun bad", "reason bad", "problem bad", "bad[0, 1]"}
    assert shown <= set(parsed.text)
    assert not {"src", "href"} & {name for _, names in parsed.structure for name in names}


def test_text_from_a_target_stays_text():
    markup = """"'><img src=x onerror=alert(1)></pre></script>&amp;|"""
    parsed = Parsed(report_page([bad(markup)]))
    assert parsed.structure == Parsed(report_page([bad()])).structure
    assert f"message {markup}" in parsed.text
    row = markdown_table([bad(f"{markup}\n")]).splitlines()[2]
    assert len(re.findall(r"(?<!\\)\|", row)) == 8 and not re.search(r"(?<!\\)<", row)


class TestPlot:
    @parameterized.expand(
        [
            ("whole", [1, 2, 3], 1),
            ("gap", [1, None, 3], 2),
            ("blown_up", [1e308, -1e308, float("inf")], 1),
            ("flat", [0, 0, 0], 1),
            ("no_values", [NAN] * 3, 0),
        ]
    )
    def test_lines_stay_in_the_frame(self, name, values, pieces):
        lines = re.findall(r'points="([^"]*)"', plot_svg([1, 2, 3], values, values, title="w", marked_step=2))
        assert len(lines) == 2 * pieces
        assert all(0 <= float(number) <= 640 for line in lines for number in re.split("[ ,]", line))

    def test_larger_values_are_higher(self):
        first, last = re.search(r'points="(\S+) (\S+)"', plot_svg([1, 2], [0, 1], [], title="w")).groups()
        assert float(last.split(",")[1]) < float(first.split(",")[1])


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_filter_and_cells_work_in_a_browser(tmp_path):
    user = """<script>
    const seen = [];
    const look = () => seen.push([...document.querySelectorAll(".requirement, .details")]
        .filter((row) => row.offsetParent).map((row) => row.id || row.cells[0].textContent).join(" "));
    const set = (input, value) => {
        input.value = value; input.dispatchEvent(new Event("input", {bubbles: true})); look();
    };
    look();
    document.querySelector(".cell.failed button").click(); look();
    set(words, "FORMULAS optim"); set(words, ""); set(level, "safety"); set(level, ""); set(signs, signs[1].value);
    document.title = seen.join(";");
    </script>"""
    (tmp_path / "r.html").write_text(report_page([good(), bad()]) + user, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + (" no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else "")
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run([*command, (tmp_path / "r.html").as_uri()], capture_output=True, timeout=300, check=True)
    everything = "CLIP-001 CLIP-003 STEP-001"
    assert re.search("<title>(.*)</title>", done.stdout.decode()).group(1).split(";") == [
        *(everything, "CLIP-001 CLIP-001-1 CLIP-003 STEP-001"),
        *("STEP-001", everything, "CLIP-003", everything, "CLIP-001"),
    ]
