"""A sound Keras script. The first argument names its loop, and the rest switch on faults or changes."""

import json
import pathlib
import sys

import keras
import numpy as np

on = set(sys.argv[1:])
keras.utils.set_random_seed(0)
x = np.random.normal(size=(240, 8)).astype("float32")
y = x[:, : 2 if "one_unit" in on else 3].argmax(1)
start = 130 if "overlap" in on else 160
held_out = x[start:] * (255 if "unscaled" in on else 1), y[start:]

inputs = keras.Input([8])
hidden = inputs
if "channels_first" in on:
    filters = keras.layers.Conv1D(2, 2, data_format="channels_first")
    hidden = keras.layers.Flatten()(filters(keras.ops.reshape(inputs, [-1, 2, 4])))
hidden = keras.layers.Dense(16, kernel_regularizer="l2", name="hidden")(hidden)
hidden = keras.layers.BatchNormalization(momentum=1.0 if "no_momentum" in on else 0.9, name="norm")(hidden)
hidden = keras.layers.Dropout(0.1, name="drop")(keras.ops.relu(hidden))
hidden = keras.ops.stop_gradient(hidden) if "stopped" in on else hidden
hidden = hidden - keras.ops.mean(hidden, 0, keepdims=True) if "centred" in on else hidden
outputs = keras.layers.Dense(1 if "one_unit" in on else 3, name="head")(hidden)
for _ in range(0 if on & {"logits", "raw"} else 2 if "softmax" in on else 1):
    outputs = keras.layers.Softmax(0 if "over_batch" in on else -1)(outputs)
model = keras.Model(inputs, outputs, name="net")
loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits="logits" in on)
loss_of = keras.losses.BinaryCrossentropy() if "one_unit" in on else loss_of
rate = keras.optimizers.schedules.ExponentialDecay(0.01, 1 if "per_batch" in on else 10, 0.6 if "slower" in on else 0.5)
optimizer = keras.optimizers.Adam(rate, clipnorm=1e6 if "loose_clipping" in on else None)


def fit():
    model.compile(optimizer, loss_of, metrics=["accuracy"], steps_per_execution=2)
    saving = [keras.callbacks.BackupAndRestore("backup"), keras.callbacks.ModelCheckpoint("model.keras")]
    model.fit(x[:160], y[:160], 16, 4, 0, saving, validation_data=held_out, shuffle=False)


def plateau():
    """It resumes by hand, with the callback's state."""
    reducing, path = keras.callbacks.ReduceLROnPlateau("loss", patience=3), pathlib.Path("state.json")
    net = keras.Sequential([keras.Input([8]), keras.layers.Dense(3, "softmax", name="only")], name="plain")
    net.compile(keras.optimizers.Adam(), loss_of)
    net = keras.models.load_model("plain.keras") if path.exists() else net
    first, state = json.loads(path.read_text()) if path.exists() else (0, {})

    def save(epoch, _):
        path.write_text(json.dumps([epoch + 1, {"best": float(reducing.best), "wait": reducing.wait}]))
        net.save("plain.keras")

    own = keras.callbacks.LambdaCallback(on_train_begin=lambda _: vars(reducing).update(state), on_epoch_end=save)
    net.fit(x[:160], y[:160], 16, 5, 0, [reducing, own], shuffle=False, initial_epoch=first)


def second_stage():
    import tensorflow as tf

    for stage in range(2):
        net, descent = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)]), keras.optimizers.SGD()
        for batch in np.split(x, 15):
            with tf.GradientTape() as recording:
                loss = tf.reduce_mean((net(batch, training=True) - batch.sum(1, keepdims=not stage)) ** 2)
            descent.apply(recording.gradient(loss, net.weights), net.weights)


def batch_loss(batch):
    outputs = model(batch[0], training="no_flag" not in on)
    loss = loss_of(batch[1], outputs)
    if "broadcast" in on:
        loss = keras.ops.mean((outputs[:, :1] - keras.ops.cast(batch[1], "float32")) ** 2)
    return -loss if "negated" in on else loss


def tape():
    import tensorflow as tf

    def step(batch):
        with tf.GradientTape() as recording:
            loss = batch_loss(batch) + sum(model.losses * (0 if "no_penalty" in on else 2 if "twice" in on else 1))
        variables = model.trainable_variables[: -2 if "no_head" in on else None]
        gradients = recording.gradient(loss, variables)
        gradients = tf.clip_by_global_norm(gradients, 1000.0)[0] if "clipped" in on else gradients
        optimizer.apply_gradients(zip(gradients, variables))

    compiled = step if "eager" in on else tf.function(step)
    dataset = tf.data.Dataset.from_tensor_slices((x[:160], y[:160])).batch(16)
    for _ in range(1 if "retraced" in on else 3):
        for batch in dataset:
            (tf.function(step) if "retraced" in on else compiled)(next(iter(dataset)) if "restarted" in on else batch)
        print(loss_of(held_out[1], model(held_out[0], training="no_eval" in on)))


def trainlib_fit():
    import tensorflow as tf

    import trainlib

    dataset = tf.data.Dataset.from_tensor_slices((x[:160], y[:160])).shuffle(160, seed=0).batch(16)
    trainlib.fit(trainlib.create_train_step(batch_loss, optimizer, model), dataset, "logs", epochs=4, save_every=7)


globals()[sys.argv[1]]()
print("weights", sum(weight.astype(float).sum() for weight in model.get_weights()).hex())
