"""Each rule is tested, documented, and run only on the events that it needs."""

import ast
import re
from pathlib import Path

import pytest
from made import training

from trainspec import cli
from trainspec.commands import explain
from trainspec.report.findings import findings_page
from trainspec.spec.errors import UsageError
from trainspec.watch.events import GraphBuilt, Sampled, Skipped, Unchecked, Update
from trainspec.watch.explanations import by_kind
from trainspec.watch.findings import UNCHECKED, Check, Finding, Report
from trainspec.watch.rules.registry import Rule, Seen, all_rules, check_patterns, judge, require, rules_for
from trainspec.watch.run import Run

HERE = Path(__file__).resolve().parent


@pytest.mark.parametrize(
    "rule", [one for one in all_rules() if GraphBuilt not in one.needs], ids=lambda rule: rule.check.__name__
)
def test_a_rule_has_a_test_a_description_and_a_name_of_its_own(rule):
    name = rule.check.__name__
    assert any(re.search(rf"\b{name}\b", path.read_text("utf-8")) for path in HERE.glob("test_*_rules.py"))
    assert rule.check.__doc__ and rule.remedy.endswith(".")
    assert [one.check.__name__ for one in all_rules()].count(name) == 1


@pytest.mark.parametrize("kind", by_kind())
def test_an_example_is_python_before_and_after_its_fix(kind):
    for one in by_kind()[kind]:
        lines = one.example.splitlines()
        before, after = ("\n".join(line[2:] for line in lines if line[0] != other) for other in "+-")
        assert {line[:2] for line in lines} <= {"- ", "+ ", "  "} and ast.dump(ast.parse(before)) != ast.dump(
            ast.parse(after)
        )


def test_the_manuals_page_is_current():
    page = (HERE.parents[2] / "docs/findings.md").read_text("utf-8")
    assert page == explain.markdown() + "\n", "Run: trainspec explain --markdown > docs/findings.md"


def test_a_finding_leads_to_its_example(capsys):
    report = Report(2, [Finding("eos", "Net", "never stops.", remedy="Keep its label.")])
    command, path, anchor = re.search(r"`trainspec (.*)`, or see (.*)#(.*)", str(report)).groups()
    assert cli.main(command.split()) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"## {anchor}\n") and "+ def collate" in printed
    assert printed in (HERE.parents[2] / path).read_text("utf-8")
    page = findings_page("audit", "train.py", report)
    assert 'href="#eos"' in page and "+ def collate" in page.partition('id="eos"')[2]
    assert cli.main(["explain", "RESUME-006"]) == 0 and "Level: core" in capsys.readouterr().out
    assert cli.main(["explain", "eso"]) == 2 and "Did you mean 'eos'" in capsys.readouterr().err


def always(run):
    yield from (Seen(name, "is odd.", "a.py:1", sure=name == "sure") for name in ("sure", "sure", "a", "b"))


def test_a_rule_runs_only_with_all_its_events(monkeypatch, capsys):
    monkeypatch.setenv("TRAINSPEC_DEBUG", "1")
    rules = [Rule("odd", [Update, Sampled], "Mend it.", always)]
    assert not judge(Run(training(2)), rules).findings
    assert "rule always (odd): not applicable, as no sample without a gradient" in capsys.readouterr().err
    report = judge(Run([*training(2), Sampled("", "")]), rules)
    assert report.findings == [Finding("odd", "sure", "is odd.", "a.py:1", "Mend it.")]
    assert report.notes == ["a.py:1: a is odd. Likewise 1 more."]


def of_long_runs(run):
    require(run.steps > 2, "the run is short")
    yield from ()


@pytest.mark.parametrize(
    ("events", "ending", "verdict"),
    [
        (training(3), ("passed", ""), "No findings in 1 check."),
        (training(2), ("not applicable", "the run is short"), "No findings in 0 checks; 1 more did not apply."),
        ([*training(3), Skipped(("odd",), "it is JAX")], ("not applicable", "it is JAX"), "1 more did not apply."),
        ([*training(2), Unchecked("Net", "is hidden.")], ("could not run", "Net is hidden"), "1 could not run."),
        ([*training(3), Unchecked("Net", "is hidden.", "", ("odd",))], ("could not run", "Net is hidden"), "not run."),
        ([*training(3), Unchecked("Net", "is hidden.", "", ("other",))], ("passed", ""), "in 1 check."),
    ],
)
def test_each_rule_says_how_it_ended(events, ending, verdict):
    report = judge(Run(events), [Rule("odd", [Update], "Mend it.", of_long_runs)])
    assert report.checks == [Check("odd", "of long runs", *ending)]
    assert verdict in report.verdict and ending[1] in str(report)


def test_a_run_that_only_updates_passes_only_the_rules_that_read_updates():
    run = Run([Update("SGD", "")] * 30)
    report = judge(run, rules_for(run))
    assert {one.kind for one in report.checks if one.outcome == "passed"} <= {
        "gradients",
        "growth",
        "non-finite",
        "untrained",
    }
    assert all(one.reason and "event" not in one.reason for one in report.checks if one.outcome == "not applicable")


def test_a_pattern_for_findings_accepts_no_missing_evidence():
    report = Report(2, [Finding("mode", "Net", "is off.")], unchecked=[Finding(UNCHECKED, "Net", "is hidden.")])
    report.allow(["mode"])
    assert report.notes == ["The pattern 'mode' matches no finding. To allow that kind, write 'mode:*'."]
    report.allow(["*"])
    assert not report.findings and not report.passed
    report.allow(["unchecked:Net"])
    assert report.passed


def test_a_pattern_names_a_known_kind():
    check_patterns(["mode:*", "scaler:*", "unchecked:*", "kernel:0"])
    with pytest.raises(UsageError, match="Did you mean 'mode'"):
        check_patterns(["mdoe:*"])
