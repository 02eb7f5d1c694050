"""Each rule is tested, documented, and run only on the events that it needs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from made import training

from trainspec.spec.errors import UsageError
from trainspec.watch.events import Proven, Sampled, Update
from trainspec.watch.findings import UNCHECKED, Finding, Report
from trainspec.watch.rules.registry import Rule, Seen, all_rules, check_patterns, judge
from trainspec.watch.run import Run

HERE = Path(__file__).resolve().parent


@pytest.mark.parametrize(
    "rule", [one for one in all_rules() if Proven not in one.needs], ids=lambda rule: rule.check.__name__
)
def test_a_rule_has_a_test_a_description_and_a_name_of_its_own(rule):
    name = rule.check.__name__
    assert any(re.search(rf"\b{name}\b", path.read_text("utf-8")) for path in HERE.glob("test_*_rules.py"))
    assert rule.check.__doc__ and rule.remedy.endswith(".")
    assert [one.check.__name__ for one in all_rules()].count(name) == 1


def test_the_manuals_tables_are_current():
    done = subprocess.run([sys.executable, str(HERE.parents[2] / "ci/rule_tables.py"), "--check"], capture_output=True)
    assert not done.returncode, done.stderr.decode()


def always(run):
    yield from (Seen(name, "is odd.", "a.py:1", sure=name == "sure") for name in ("sure", "sure", "a", "b"))


def test_a_rule_runs_only_with_all_its_events(monkeypatch, capsys):
    monkeypatch.setenv("TRAINSPEC_DEBUG", "1")
    rules = [Rule("odd", [Update, Sampled], "Mend it.", always)]
    assert judge(Run(training(2)), rules) == Report(2)
    assert "rule always (odd): skipped, as there is no Sampled event" in capsys.readouterr().err
    report = judge(Run([*training(2), Sampled("", "")]), rules)
    assert report.findings == [Finding("odd", "sure", "is odd.", "a.py:1", "Mend it.")]
    assert report.notes == ["a.py:1: a is odd. Likewise 1 more."]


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
