"""What stands behind each requirement: a source, something that fails it, and its place in a quick run."""

import itertools

import pytest
from command_line import trainspec

from trainspec.mutants import evidence
from trainspec.mutants.edits import edits
from trainspec.spec import requirement
from trainspec.spec.requirement import catalogue
from trainspec.suite.pairs import covering_rows


def test_something_is_known_to_fail_each_requirement():
    assert {*edits(), *evidence.by_mutants(), *evidence.by_originals()} == set(catalogue())


def test_each_edit_still_fits_the_source():
    for edit in edits().values():
        assert edit.old != edit.new and compile(edit.edited(), edit.file, "exec")


def test_the_command_shows_what_fails_a_requirement(tmp_path):
    done = trainspec("mutants", "--requirements", "DECAY-004", "ACCUM-001", cwd=tmp_path)
    assert done.returncode == 0 and [line.split()[1] for line in done.stdout.splitlines()[:2]] == ["fails", "fails"]
    assert not done.stderr


def test_our_own_choice_is_refused_at_the_core_level(tmp_path):
    (tmp_path / "test_it.py").write_text('@requirement("NEW-001", CORE, sources.OURS)\ndef test_it(): pass')
    with pytest.raises(ValueError, match="NEW-001 is our own choice"):
        list(requirement._requirements_in(tmp_path / "test_it.py"))


def test_a_covering_array_has_every_possible_pair_in_few_rows():
    names = list("abcdefghijkl")
    rows = covering_rows(names, needs={"b": "a"}, apart={"c": "d"})
    seen = {(x, x in row, y, y in row) for row in rows for x, y in itertools.combinations(names, 2)}
    assert len(seen) == 4 * 66 - 2 and not {("a", False, "b", True), ("c", True, "d", True)} & seen
    assert len(rows) <= 12


def test_tensorflow_starts_in_silence(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    done = trainspec("run", "--", "--case", "LOOP-001", cwd=tmp_path, TF_ENABLE_ONEDNN_OPTS="1")
    assert (done.returncode, done.stderr) == (0, "")
