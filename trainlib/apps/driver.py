"""The driver: runs an application through iteration messages."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Iterable, Iterator, Mapping

import tensorflow.compat.v1 as tf

from trainlib.apps.iterations import is_due
from trainlib.core.arguments import Path, check_counts, graph_mode_only
from trainlib.core.endings import END_OF_INPUT
from trainlib.core.handlers import HistoryHandler
from trainlib.core.logdir.stored import step_of
from trainlib.core.messages import INFER, NETWORK_OUTPUT, TF_SUMMARIES, IterationMessage, new_message
from trainlib.core.outline import Handler, logger
from trainlib.graph.session_run import SessionRun
from trainlib.graph.structure import check_input


class Application:
    """What a driver runs. Subclass it, or give any object the same members.

    Attributes:
        train_op: Run in training iterations only.
        outputs: Fetches for every iteration: a dict of scalars under CONSOLE, anything under NETWORK_OUTPUT,
            and a merged summary under TF_SUMMARIES. Each is optional.
    """

    train_op: Any = None
    outputs: Mapping[str, Any] = {}

    def set_iteration_update(self, message: IterationMessage) -> None:
        """Called before each iteration, to add to `message.ops_to_run` and `message.data_feed_dict`."""

    def interpret_output(self, output: Any) -> bool:
        """Called with each iteration's NETWORK_OUTPUT. Inference ends when this returns false."""
        return True


class ApplicationDriver(SessionRun):
    """Training, validation and inference loops for an `Application` in the default graph.

    An interval of 0 means never. A `model_dir` that holds checkpoints is resumed, as `train` resumes a logdir.

    Args:
        application: What to run.
        model_dir: For checkpoints, and for summaries in "training" and "validation" below it. None writes nothing.
        initial_iter: The iteration that a fresh run counts on from. A resumed run goes on from its checkpoint.
        final_iter: The last training iteration.
        validation_every_n: Validate after every multiple of this.
        validation_max_iter: The iterations in one round of validation.
        save_every_n: Save at every multiple of this, as well as at the end.
        tensorboard_every_n: Write training summaries at every multiple of this. Validation always writes them.
        handlers: `Handler`s, such as `EarlyStopping`.
        coordinator: A `Coordinator` through which to ask for a stop.
        scaffold: For a custom initialiser or saver.
        config: The session's `ConfigProto`.
    """

    def __init__(
        self,
        application: Any,
        model_dir: Path = None,
        *,
        initial_iter: int = 0,
        final_iter: int = 0,
        validation_every_n: int = 0,
        validation_max_iter: int = 1,
        save_every_n: int = 0,
        tensorboard_every_n: int = 1,
        handlers: Iterable[Handler] = (),
        coordinator: tf.train.Coordinator | None = None,
        scaffold: tf.train.Scaffold | None = None,
        config: tf.ConfigProto | None = None,
    ) -> None:
        super().__init__(
            scaffold,
            {"config": config},
            model_dir=model_dir,
            handlers=handlers,
            validation_every_n=validation_every_n,
            validation_max_iter=validation_max_iter,
            save_every_n=save_every_n,
        )
        check_counts(initial_iter=initial_iter, final_iter=final_iter, tensorboard_every_n=tensorboard_every_n)
        self.application = application
        self.final_iter: int = final_iter
        self.iteration = self._initial_iter = initial_iter
        self._tensorboard_every_n = tensorboard_every_n
        self._coordinator = coordinator or tf.train.Coordinator()
        self._fetches: Any = None

    def run_vars(self, session: tf.Session, message: IterationMessage) -> None:
        """Run one iteration, and put its values in `message.current_iter_output`."""
        train_op: Any = []
        try:
            self._fetches = None
            self.application.set_iteration_update(message)
            fetches = {key: value for key, value in self.application.outputs.items() if value is not None}
            self._fetches = fetches
            skips_summaries = message.is_training and not is_due(message.current_iter, self._tensorboard_every_n)
            if skips_summaries or message.is_inference:
                fetches.pop(TF_SUMMARIES, None)
            fetches.update(message.ops_to_run)
            if self.application.train_op is not None:
                if message.is_training:
                    # Beside the fetches, not among them, where one of the application's keys could replace it.
                    train_op = self.application.train_op
                else:
                    self._refuse_training(fetches, self.application.train_op, message.phase)
            _, message.current_iter_output = session.run(
                (train_op, fetches), message.data_feed_dict, message.run_options, message.run_metadata
            )
        finally:
            message.ops_to_run, message.data_feed_dict = {}, {}

    @graph_mode_only
    def train(self) -> int:
        """Train up to `final_iter`, or until asked to stop. Return the last iteration that ran."""
        validates = self._validation_every_n and self._validation_max_iter
        if not validates and any(isinstance(handler, HistoryHandler) for handler in self.handlers):
            raise ValueError(
                "EarlyStopping and BestCheckpoint need metrics, and this run never validates. "
                "Give it validation_every_n, and a ModelTrainer validation_data."
            )
        self._is_training = True
        self._train()
        return self.iteration

    @graph_mode_only
    def infer(self) -> bool:
        """Run inference from the newest checkpoint. Return whether it finished, rather than being stopped."""
        self._is_training = self._stop_requested = False
        with self._opened():
            checkpoint = self.saving_in(self.model_dir, None).checkpoints.newest() if self.model_dir else None
            if self.model_dir and checkpoint is None:
                raise FileNotFoundError(f"{self.model_dir} holds no checkpoint to run inference from.")
            with self._resumed(checkpoint):
                messages = (new_message(number, INFER) for number in itertools.count())
                while not self._should_stop():
                    message = next(messages)
                    if not self._ran(message) or not self._interpret(message):
                        return True
                    self._stop_if_asked(message)
        return False

    @contextlib.contextmanager
    def _resumed(self, checkpoint: str | None) -> Iterator[None]:
        self.iteration = self._initial_iter if checkpoint is None else step_of(checkpoint)
        with super()._resumed(checkpoint):
            yield

    def _should_stop(self) -> bool:
        finished = self._is_training and self.iteration >= self.final_iter
        return finished or super()._should_stop() or self._coordinator.should_stop()

    def _take(self, message: IterationMessage) -> bool:
        if not self._ran(message):
            return False
        if message.is_training:
            self.iteration = message.current_iter
        message.to_tf_summary(self.event_log(message.phase))
        self._interpret(message)
        return True

    def _interpret(self, message: IterationMessage) -> Any:
        return self.application.interpret_output(message.output_for(NETWORK_OUTPUT))

    def _ran(self, message: IterationMessage) -> bool:
        try:
            self.run_vars(self.session, message)
        except END_OF_INPUT as error:
            train_op = self.application.train_op
            if message.is_training and train_op is not None:
                reader = "set_iteration_update" if self._fetches is None else "an output of the application"
                check_input(error, train_op, self._fetches, reader, feeds=self._fetches is None, has_limit=True)
            return False
        logger.info("%s", message.to_console_string())
        return True
