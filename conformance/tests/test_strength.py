"""What stands behind each requirement: a source, and cases that cover each pair of arguments."""

import itertools

import pytest
from command_line import trainspec

from trainspec.spec import requirement
from trainspec.suite.pairs import covering_rows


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
