"""examples/train_gan.py, in a short form."""

import runpy
from pathlib import Path

import numpy as np
import pytest


def test_samples_come_to_match_the_distribution(tmp_path, capsys):
    image = pytest.importorskip("matplotlib.image")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_gan.py"))
    example["main"]([str(tmp_path), "--iterations", "1000"])

    _, generated = example["sample"](str(tmp_path))
    np.testing.assert_allclose(generated.mean(0), example["MEAN"], atol=0.15)
    np.testing.assert_allclose(np.cov(generated.T), example["COVARIANCE"], atol=0.15)
    assert "samples.png" in capsys.readouterr().out
    assert image.imread(str(tmp_path / "samples.png")).std() > 0
