"""The limits on the files that the command reads, and how it writes its own."""

import json
import os
import sys
import time

import numpy as np
import pytest
from command_line import TESTS, adapter, python, trainspec

from trainspec.cli import main
from trainspec.harness import outputs
from trainspec.harness.deviations import holds_deviations, load_deviations
from trainspec.harness.results import CaseResult, Results
from trainspec.report.matrix import write_report
from trainspec.spec.errors import UsageError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's devices and resource limits")

REQUIREMENT = {"level": "core", "statement": "Holds."}
PASSING = Results("mine", requirements={"A-1": REQUIREMENT}, cases=[CaseResult("A-1", "", "passed")])


def deviations(**changes):
    keys = {"requirement": '"STEP-001"', "kind": '"failed"', "reason": '"Why."', **changes}
    return "version = 1\n[[deviation]]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items())


def results(**changes):
    keys = {"format": "trainspec-results", "version": 1, **vars(PASSING), "cases": [vars(PASSING.cases[0])]}
    del keys["search"]
    return json.dumps({**keys, **changes})


def with_extra(text):
    return results(extra="@").replace('"@"', text)


ODD_FILES = {
    "large.toml": (lambda: deviations() + "#" * 10**6, "larger than 1 MB"),
    "arrays.toml": (lambda: deviations(cases="[" * 9000 + "]" * 9000), "nested more than 32 deep"),
    "tables.toml": (lambda: deviations(versions="{a=" * 40 + "1" + "}" * 40), "nested more than 32 deep"),
    "dotted.toml": (lambda: deviations(**{"a." * 20_000 + "a": 1}), "nested more than 32 deep"),
    "quoted.toml": (lambda: deviations(**{r"""'a' . "\"" .""" * 10_000 + "a": 1}), "nested more than 32 deep"),
    "many_keys.toml": (lambda: deviations(**{f"k{n}" + ".a" * 30: 1 for n in range(9000)}), "100,000 dots"),
    "classes.toml": (lambda: deviations(match='"(?i)' + r"[ -\uffff]" * 9000 + '"'), "3 s"),
    "long_dotted.toml": (lambda: deviations(**{"a." * 400_000 + "a": 1}), "past a limit"),
    "repeat.toml": (lambda: deviations(match='"x{123456789012}"'), "no regular expression"),
    "groups.toml": (lambda: deviations(match=repr("(" * 5000 + ")" * 5000)), "no regular expression"),
    "product.toml": (lambda: deviations(requirement=["STEP-001"] * 30_000, cases=["*"] * 90_000), "20,000 pairs"),
    "range.toml": (lambda: deviations(versions=f'{{python = ">={"9" * 5000}"}}'), "at most 200 characters"),
    "version.toml": (lambda: "version = 0x" + "f" * 9000, "malformed"),
    "number.toml": (lambda: "version = " + "9" * 900_000, "10,000 digits"),
    "key.toml": (lambda: deviations(**{"k" * 10**5: 1}), "malformed"),
    "large.json": (lambda: results() + " " * 32 * 10**6, "larger than 32 MB"),
    "deep.json": (lambda: with_extra("[" * 10**6 + "]" * 10**6), "nested more than 32 deep"),
    "just_too_deep.json": (lambda: with_extra("[" * 32 + "]" * 32), "nested more than 32 deep"),
    "lists.json": (lambda: with_extra("[" + "[[]]," * 6_000_000 + "0]"), "2,000,000 commas"),
    "number.json": (lambda: with_extra("9" * 10**6), "10,000 digits"),
    "heading.json": (lambda: results(target="t" * 6000), "5000 characters"),
    "rows.json": (lambda: results(requirements={f"A-{n}": REQUIREMENT for n in range(5001)}), "5000 properties"),
    "key.json": (lambda: results(versions={"\n" * 10**5: 1}), "damaged"),
}


def refusal(path):
    reading = ["run", "--target", adapter("Correct"), "--deviations"] if path.suffix == ".toml" else ["report"]
    passed_on = ["--", "-n0", "--collect-only"] if path.suffix == ".toml" else []
    done = trainspec(*reading, path.name, *passed_on, cwd=path.parent)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr[-1000:]
    assert path.name in done.stderr and len(done.stderr) < 1000
    return done.stderr


@pytest.mark.parametrize("name", ODD_FILES)
def test_an_odd_file_gets_one_line(tmp_path, name):
    content, message = ODD_FILES[name]
    (tmp_path / name).write_text(content())
    assert message in refusal(tmp_path / name)


@pytest.mark.parametrize(("suffix", "message"), [(".toml", "plain file"), (".json", "32 MB")])
def test_a_file_without_an_end_gets_one_line(tmp_path, suffix, message):
    (tmp_path / f"zero{suffix}").symlink_to("/dev/zero")
    assert message in refusal(tmp_path / f"zero{suffix}")


def test_files_within_the_limits_are_read_whole(tmp_path):
    (tmp_path / "known.toml").write_text(deviations(cases=[f"case-{n}" for n in range(20_000)]))
    assert len(load_deviations(tmp_path / "known.toml")) == 20_000
    case = vars(CaseResult("A-1", "", "failed", "failed", "m" * 4000))
    (tmp_path / "r.json").write_text(results(cases=[case] * 7000, extra=json.loads("[" * 31 + "]" * 31)))
    assert Results.read(tmp_path / "r.json").counts("core") == {"failed": 7000}


@pytest.mark.parametrize(
    "piece", ["\n", " ", "[ ", '."', ".'a", r'."\"', ".a" * 31 + "\n", "." + "a" * 1000], ids=range(8)
)
def test_the_search_before_parsing_takes_linear_time(tmp_path, piece):
    path = tmp_path / "mine.toml"
    path.write_text(piece * (200_000 // len(piece)))
    began = time.process_time()
    assert not holds_deviations(path)
    with pytest.raises(UsageError):
        load_deviations(path)
    assert time.process_time() - began < 5


def test_a_megabyte_of_ordinary_deviations_is_read(tmp_path):
    entry = deviations(cases='["lr-0.1"]', versions='{ torch = ">=2.4" }', reason='"`torch.optim.SGD.step` skips it."')
    (tmp_path / "known.toml").write_text("version = 1" + entry.replace("version = 1", "") * 6000)
    assert len(load_deviations(tmp_path / "known.toml")) == 6000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_as_windows_saves_them(tmp_path, encoding):
    PASSING.write(tmp_path / "r.json")
    (tmp_path / "r.json").write_bytes((tmp_path / "r.json").read_text().replace("\n", "\r\n").encode(encoding))
    assert Results.read(tmp_path / "r.json") == PASSING


def test_results_come_through_a_pipe():
    reader, writer = os.pipe()
    with open(writer, "w") as stream:
        stream.write(results())
    with open(reader):
        assert main(["report", f"/dev/fd/{reader}"]) == 0


# The disk fills as the first output is about to be written.
FULL_DISK = """
import resource, sys
from trainspec.cli import main

def fill(event, arguments):
    if event == "open" and isinstance(arguments[1], str) and arguments[1] in "wx" and "out/" in str(arguments[0]):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

sys.addaudithook(fill)
sys.exit(main())
"""


@pytest.mark.skipif(sys.version_info < (3, 8), reason="needs audit hooks")
@pytest.mark.parametrize("command", ["run", "report"])
def test_a_full_disk_leaves_the_earlier_files_and_the_verdict(tmp_path, command):
    out = tmp_path / "out"
    PASSING.write(out / "r.json")
    write_report([PASSING], out / "r.html")
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    run = ["--target", adapter("Correct"), "--json", "out/r.json", "--", "-n0", "--case", "STEP-001[sgd-mlp]"]
    arguments = [command, "--html", "out/r.html", *(run if command == "run" else ["out/r.json"])]
    done = python("-c", FULL_DISK, *arguments, cwd=tmp_path)
    names = ["r.json", "r.html"] if command == "run" else ["r.html"]
    assert done.stderr.splitlines() == [f"trainspec: Cannot write out/{name}: File too large." for name in names]
    assert done.returncode == 2 and "PASS" in done.stdout.splitlines()[-1]
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_an_output_keeps_its_link_and_its_mode(tmp_path):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    real.touch(0o600)
    link.symlink_to(real)
    PASSING.write(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and Results.read(real) == PASSING


def test_an_output_may_be_a_pipe(tmp_path):
    PASSING.write(tmp_path / "r.json")
    assert "</html>" in trainspec("report", "r.json", "--html", "/dev/stdout", cwd=tmp_path).stdout


def test_a_name_that_is_too_long_gets_one_line(tmp_path):
    done = trainspec("run", "--target", adapter("Correct"), "--json", "n" * 300, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "Cannot write" in done.stderr


def test_junit_xml_that_cannot_be_written_is_refused_at_once(tmp_path):
    done = trainspec("run", "--target", adapter("Correct"), "--", f"--junitxml={__file__}/r.xml", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "Cannot write" in done.stderr


OTHERS = {
    "page": (outputs.PAGE, "<!DOCTYPE html><html><body>My own page</body></html>"),
    "page_about_us": (outputs.PAGE, '<!doctype html>\n<html lang="en"><title>Training conformance</title>trainspec'),
    "results": (outputs.RESULTS, '{"artifact": "trainspec-results"}'),
    "findings": (outputs.FINDINGS, 'name: "trainspec-findings"'),
    "junit": (outputs.JUNIT, '<?xml version="1.0"?><project></project>'),
}


@pytest.mark.parametrize("other", OTHERS)
def test_a_file_that_only_looks_like_ours_is_not_replaced(tmp_path, other):
    kind, text = OTHERS[other]
    (tmp_path / "mine").write_text(text)
    with pytest.raises(UsageError, match="Will not overwrite"):
        outputs.check_writable(tmp_path / "mine", kind)


def test_arrays_with_a_header_are_no_recording(tmp_path):
    np.savez(tmp_path / "data.npz", header=["age", "height"])
    with pytest.raises(UsageError, match="Will not overwrite"):
        outputs.check_writable(tmp_path / "data.npz", outputs.RECORDING)


def test_our_own_files_are_replaced_also_those_of_a_release(tmp_path):
    write_report([PASSING], tmp_path / "r.html")
    outputs.check_writable(tmp_path / "r.html", outputs.PAGE)
    outputs.check_writable(TESTS / "released/report-0.2.0.html", outputs.PAGE)
    outputs.check_writable(TESTS / "released/results.json", outputs.RESULTS)
    outputs.check_writable(TESTS / "released/recording.npz", outputs.RECORDING)


@pytest.mark.parametrize(
    "command",
    ["run --html", "report r.json --html", "audit t.py --html", "resume t.py --html", "compare t.py r --html"],
)
def test_no_command_replaces_the_users_page(tmp_path, capsys, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    PASSING.write(tmp_path / "r.json")
    (tmp_path / "t.py").touch()
    (tmp_path / "index.html").write_text(OTHERS["page"][1])
    assert main([*command.split(), "index.html"]) == 2 and "Will not overwrite index.html" in capsys.readouterr().err
    assert (tmp_path / "index.html").read_text() == OTHERS["page"][1]
