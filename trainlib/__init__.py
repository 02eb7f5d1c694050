"""Train ops, train loops, GAN ops, decay functions, iteration messages and towers for TensorFlow graphs."""

from trainlib import gan
from trainlib.cluster import Cluster
from trainlib.decay import create_learning_rate_decay_fn
from trainlib.driver import Application, ApplicationDriver, Handler
from trainlib.gan import (
    ACGANModel,
    CycleGANLoss,
    CycleGANModel,
    GANLoss,
    GANModel,
    GANTrainOps,
    GANTrainSteps,
    InfoGANModel,
    StarGANModel,
    acgan_model,
    cyclegan_loss,
    cyclegan_model,
    features,
    gan_loss,
    gan_model,
    gan_train,
    gan_train_ops,
    get_joint_train_hooks,
    get_sequential_train_hooks,
    get_sequential_train_steps,
    infogan_model,
    losses,
    stargan_loss,
    stargan_model,
)
from trainlib.gradients import (
    adaptive_clipping_fn,
    add_gradients_summaries,
    clip_gradient_norms,
    clip_gradient_norms_fn,
    multiply_gradients,
)
from trainlib.handlers import BestCheckpoint, EarlyStopping
from trainlib.hooks import RunTrainOpsHook
from trainlib.iteration import (
    CONSOLE,
    INFER,
    NETWORK_OUTPUT,
    TF_SUMMARIES,
    TRAIN,
    VALID,
    IterationMessage,
    IterationMessageGenerator,
)
from trainlib.loop import train
from trainlib.optimize import OPTIMIZER_CLS_NAMES, OPTIMIZER_SUMMARIES, optimize_loss
from trainlib.progress import ProgressHandler, ProgressHook
from trainlib.restore import assign_from_checkpoint_fn
from trainlib.towers import Tower
from trainlib.train_op import create_train_op
from trainlib.trainer import ModelTrainer

__all__ = [
    "CONSOLE",
    "INFER",
    "NETWORK_OUTPUT",
    "OPTIMIZER_CLS_NAMES",
    "OPTIMIZER_SUMMARIES",
    "TF_SUMMARIES",
    "TRAIN",
    "VALID",
    "ACGANModel",
    "Application",
    "ApplicationDriver",
    "BestCheckpoint",
    "Cluster",
    "CycleGANLoss",
    "CycleGANModel",
    "EarlyStopping",
    "GANLoss",
    "GANModel",
    "GANTrainOps",
    "GANTrainSteps",
    "Handler",
    "InfoGANModel",
    "IterationMessage",
    "IterationMessageGenerator",
    "ModelTrainer",
    "ProgressHandler",
    "ProgressHook",
    "RunTrainOpsHook",
    "StarGANModel",
    "Tower",
    "acgan_model",
    "adaptive_clipping_fn",
    "add_gradients_summaries",
    "assign_from_checkpoint_fn",
    "clip_gradient_norms",
    "clip_gradient_norms_fn",
    "create_learning_rate_decay_fn",
    "create_train_op",
    "cyclegan_loss",
    "cyclegan_model",
    "features",
    "gan",
    "gan_loss",
    "gan_model",
    "gan_train",
    "gan_train_ops",
    "get_joint_train_hooks",
    "get_sequential_train_hooks",
    "get_sequential_train_steps",
    "infogan_model",
    "losses",
    "multiply_gradients",
    "optimize_loss",
    "stargan_loss",
    "stargan_model",
    "train",
]
