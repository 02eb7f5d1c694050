"""The project's own tests run beside the suite."""

import numpy as np
import tinytrainer


def test_it_learns_a_threshold(tmp_path):
    inputs = np.linspace(-1, 1, 64)[:, None]
    labels = 1.0 * (inputs > 0)
    model = tinytrainer.Model([("unit", False)], {"unit/kernel": np.zeros((1, 1)), "unit/bias": np.zeros(1)}, "sigmoid")
    settings = tinytrainer.Settings(learning_rate=1.0, epochs=50)
    trainer = tinytrainer.Trainer(model, tinytrainer.Optimizer(), settings, tmp_path / "checkpoint")
    trainer.fit({"inputs": inputs, "labels": labels})
    assert model.loss_and_gradients(inputs, labels)[0] < 0.2
