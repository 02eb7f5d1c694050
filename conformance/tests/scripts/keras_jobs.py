"""A Keras script without a seed, whose epochs may be long. The arguments choose how it saves, and switch on faults."""

import os
import sys
from pathlib import Path

import keras
import numpy as np

on = set(sys.argv[1:])
x = np.random.normal(size=(400_000 if "long" in on else 256, 8)).astype("float32")
y, size = (x[:, 0] > 0).astype("int32"), 8 if on & {"long", "accumulated"} else 32
held_out = np.random.normal(size=(64, 8)).astype("float32") * (255 if "unscaled" in on else 1), y[:64]
layers = [keras.layers.Dense(16, "relu" if "relu" in on else "tanh", name="hidden"), keras.layers.Dense(2, name="head")]
layers.insert(1, keras.layers.Dropout(0.1 * ("dropout" in on)))
if "dropout" in on:  # On PyTorch, a lone layer draws the same masks however its batch is split.
    layers.insert(0, keras.layers.Dropout(0.1))
model = keras.Sequential([keras.Input([8]), *layers], name="net")
optimizer = keras.optimizers.Adam(0.01, gradient_accumulation_steps=4 if "accumulated" in on else None)
model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
first = int(Path("epoch").read_text()) if os.path.exists("epoch") else 0
if "orbax" in on:
    import orbax.checkpoint as orbax

    optimizer.build(model.trainable_variables)
    variables = [*model.weights, *([] if "optimizer" in on else optimizer.variables)]
    manager = orbax.CheckpointManager(os.path.abspath("saved"))
    if manager.latest_step():
        first = manager.latest_step()
        for variable, value in zip(variables, manager.restore(first, args=orbax.args.StandardRestore())):
            variable.assign(value)
elif first and "optimizer" in on:
    model.set_weights(keras.saving.load_model("last.keras").get_weights())
elif first:
    model = keras.saving.load_model("last.keras")


def save(epoch, _):
    if "orbax" in on:
        manager.save(epoch + 1, args=orbax.args.StandardSave([one.numpy() for one in variables]))
        return
    keras.saving.save_model(model, "last.keras")
    Path("epoch").write_text(str(epoch + 1))


saving = keras.callbacks.LambdaCallback(on_epoch_end=save)
model.fit(
    x, y, size, 40 if "orbax" in on else 5, 0, [saving], validation_data=held_out, shuffle=False, initial_epoch=first
)
