import re
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "train_digits.py"


def test_digits_example_learns_and_resumes(tmp_path, monkeypatch, capsys):
    for steps, expected in [(400, "1 to 400"), (1, "401 to 401")]:
        monkeypatch.setattr(sys, "argv", ["train_digits.py", "--logdir", str(tmp_path), "--steps", str(steps)])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        trained, accuracy = re.search(r"Steps (.*): held-out accuracy (.*)%", capsys.readouterr().out).groups()
        assert trained == expected and float(accuracy) >= 95
