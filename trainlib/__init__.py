"""Train steps and `fit` for TensorFlow 2. Train ops, loops, GAN ops, iteration messages and towers for graphs."""

from trainlib import gan, slim
from trainlib.apps.driver import Application, ApplicationDriver
from trainlib.apps.iterations import IterationMessageGenerator
from trainlib.apps.towers import Tower
from trainlib.apps.trainer import ModelTrainer
from trainlib.core.decay import create_learning_rate_decay_fn, piecewise_decay_fn, with_warmup
from trainlib.core.gradients import adaptive_clipping_fn
from trainlib.core.handlers import BestCheckpoint, EarlyStopping, ReduceRateOnPlateau
from trainlib.core.messages import CONSOLE, INFER, NETWORK_OUTPUT, TF_SUMMARIES, TRAIN, VALID, IterationMessage
from trainlib.core.missing import advising
from trainlib.core.outline import Handler
from trainlib.core.progress import ProgressHandler
from trainlib.eager.fit import fit
from trainlib.eager.saving import warm_start
from trainlib.eager.step import create_train_step
from trainlib.gan import *  # noqa: F403
from trainlib.graph.cluster import Cluster
from trainlib.graph.hooks import ProgressHook
from trainlib.graph.optimize import OPTIMIZER_CLS_NAMES, OPTIMIZER_SUMMARIES, optimize_loss
from trainlib.graph.restore import assign_from_checkpoint_fn
from trainlib.slim.buckets import bucket_by_sequence_length
from trainlib.slim.hparams import HParams
from trainlib.slim.train_eval import *  # noqa: F403
from trainlib.slim.training import *  # noqa: F403

__all__ = [
    "CONSOLE",
    "INFER",
    "NETWORK_OUTPUT",
    "OPTIMIZER_CLS_NAMES",
    "OPTIMIZER_SUMMARIES",
    "TF_SUMMARIES",
    "TRAIN",
    "VALID",
    "Application",
    "ApplicationDriver",
    "BestCheckpoint",
    "Cluster",
    "EarlyStopping",
    "HParams",
    "Handler",
    "IterationMessage",
    "IterationMessageGenerator",
    "ModelTrainer",
    "ProgressHandler",
    "ProgressHook",
    "ReduceRateOnPlateau",
    "Tower",
    "adaptive_clipping_fn",
    "assign_from_checkpoint_fn",
    "bucket_by_sequence_length",
    "create_learning_rate_decay_fn",
    "create_train_step",
    "fit",
    "gan",
    "optimize_loss",
    "piecewise_decay_fn",
    "warm_start",
    "with_warmup",
]
__all__ += gan.__all__
__all__ += slim.train_eval.__all__
__all__ += slim.training.__all__

__getattr__ = advising(
    __name__,
    {
        "learning evaluation training": "It is in trainlib.slim.",
        "eval": "TF-GAN's is trainlib.gan.eval.",
        "bucket": "Use bucket_by_sequence_length, or tf.data.Dataset.group_by_window.",
        "parse_values": "Use HParams(...).parse(text).values().",
        "*_sample resample_at_rate weighted_resample": "Use tf.data.Dataset.rejection_resample.",
        "batch_sequences_with_states *StateSaver NextQueuedSequenceBatch": "Cut sequences with tf.data.Dataset.window.",
        "FeedingQueueRunner": "Use tf.data.Dataset.from_generator.",
        "*Strategy byte_size_load_fn": "Give tf.compat.v1.train.replica_device_setter a ps_strategy of your own.",
        "Tuner": "Use KerasTuner.",
        "*": "Layers, arg_scope, losses and metrics are tf-slim's, which trainlib.slim hands on.",
    },
)
