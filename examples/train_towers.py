"""Train a digit classifier on two towers, with validation, early stopping and the best checkpoint kept.

    python examples/train_towers.py runs/digits

Stop it and run the same command again: it goes on from where it was.
"""

from __future__ import annotations

import argparse
from typing import Any, Mapping

import tensorflow.compat.v1 as tf

import trainlib
from trainspec_fixtures.digits import load_digits

DEVICES = ("/cpu:0", "/cpu:1")


def dense(inputs: Any, units: int, name: str) -> Any:
    with tf.variable_scope(name):
        kernel = tf.get_variable("kernel", [inputs.shape[1], units], regularizer=lambda w: 1e-4 * tf.nn.l2_loss(w))
        return tf.matmul(inputs, kernel) + tf.get_variable("bias", [units], initializer=tf.zeros_initializer())


def model(batch: Mapping[str, Any], is_training: bool) -> tuple[Any, dict[str, Any]]:
    hidden = tf.nn.relu(dense(batch["inputs"], 64, "hidden"))
    if is_training:
        hidden = tf.nn.dropout(hidden, rate=0.1)
    logits = dense(hidden, 10, "output")
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=batch["labels"], logits=logits)
    correct = tf.equal(tf.argmax(logits, axis=1), batch["labels"])
    return tf.reduce_mean(losses), {"accuracy": tf.reduce_mean(tf.cast(correct, tf.float32))}


def build() -> Any:
    """The same model on one fixed batch, as a train op that needs no feeds: the form that `trainspec audit` takes."""
    batch = {name: tf.constant(values[:64]) for name, values in load_digits()[0].items()}
    loss, _ = model(batch, is_training=True)
    return trainlib.create_train_op(loss + tf.losses.get_regularization_loss(), tf.train.AdamOptimizer(0.01))


def train(model_dir: str, epochs: int) -> dict[str, dict[str, float]]:
    training, held_out = load_digits()
    validation, test = ({name: values[half::2] for name, values in held_out.items()} for half in (0, 1))
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        towers = [trainlib.Tower(model, training, device) for device in DEVICES]
    trainer = trainlib.ModelTrainer(
        towers,
        training,
        validation,
        test,
        model_dir=model_dir,
        batch_size=64,
        epochs=epochs,
        learning_rate=0.01,
        handlers=[trainlib.ProgressHandler(), trainlib.EarlyStopping(), trainlib.BestCheckpoint()],
        config=tf.ConfigProto(device_count={"CPU": len(DEVICES)}),
    )
    return trainer.train()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_dir", help="for checkpoints and summaries; a run that is there is resumed")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args(argv)
    for name, metrics in train(arguments.model_dir, arguments.epochs).items():
        print(f"{name}: loss {metrics['loss']:.4f}, accuracy {metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
