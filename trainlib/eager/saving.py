"""Checkpoints of variables by name, which are TensorFlow's own kind, and warm starts from either mode's."""

from __future__ import annotations

import itertools
import json
from typing import Any, Callable, Collection, Mapping, Sequence

import tensorflow as tf

from trainlib.core._tf import as_variable, copies_of
from trainlib.core.arguments import Path, as_path, eager_mode_only
from trainlib.core.logdir import files, notes
from trainlib.core.logdir.checkpoints import BASENAME, Checkpoints, Saving, is_saveable
from trainlib.core.logdir.stored import contents_of, readable_prefix
from trainlib.eager.labels import Label, listed_labels, match, model_labels
from trainlib.eager.model import Model, name_of

_NOTE = "trainlib"
_FORMAT_VERSION = 2
# What the run adds to its variables: a note for JSON, and tensors by name.
Extras = Callable[[], "tuple[dict[str, Any], dict[str, tf.Tensor]]"]


class VariableSaving(Saving):
    """The note and the handlers' states go inside the checkpoint, so that a kill cannot part them from the weights."""

    def __init__(self, folder: str, keep: int, variables: Mapping[str, tf.Variable], extras: Extras) -> None:
        self.checkpoints = Checkpoints(folder, {BASENAME: keep})
        # One replica's copies: the chief saves alone, and so must start no collective.
        self._variables, self._extras = {key: copies_of(each)[0] for key, each in variables.items()}, extras

    def prepare(self) -> None:
        super().prepare()
        with files.writing(self.checkpoints.logdir):
            self.checkpoints.record()

    def _write(self, step: int, states: Mapping[str, Any]) -> str:
        note, tensors = self._extras()
        text = notes.as_text(_FORMAT_VERSION, {**note, "states": states})
        tensors = {**tensors, **{key: variable.read_value() for key, variable in self._variables.items()}}
        tensors.update({_NOTE: tf.constant(text), "global_step": tf.constant(step, tf.int64)})

        def write(prefix: str) -> str:
            path, whole = f"{prefix}-{step}", [""] * len(tensors)
            with tf.device("CPU"):
                tf.raw_ops.SaveV2(
                    prefix=path, tensor_names=list(tensors), shape_and_slices=whole, tensors=list(tensors.values())
                )
            return path

        return self.checkpoints.save(step, write, {}, [])

    def _unsound(self) -> set[str]:
        # An accumulation cycle's sums may have overflowed. The resumed run then skips that update, as this one would.
        lasting = (variable for key, variable in self._variables.items() if not key.startswith("window/"))
        return {name_of(variable) for variable in lasting if variable.dtype.is_floating and not is_saveable(variable)}


class Checkpoint:
    """One that is being read."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._shapes, self._dtypes = contents_of(prefix)

    def note(self) -> dict[str, Any]:
        if _NOTE not in self._shapes:
            raise ValueError(
                f"The checkpoint {self._prefix} was not written by fit. Train in another logdir, and start from its "
                "weights with warm_start(model, checkpoint, names)."
            )
        note = json.loads(self.read([_NOTE])[_NOTE].numpy())
        if note["version"] > _FORMAT_VERSION:
            raise ValueError(f"{self._prefix} has the format version {note['version']}, which needs a newer trainlib.")
        return dict(note)

    def keys_in(self, *folders: str) -> list[str]:
        return [key for key in self._shapes if key.partition("/")[0] in folders]

    def read(self, keys: list[str]) -> dict[str, tf.Tensor]:
        if not keys:
            return {}
        whole, dtypes = [""] * len(keys), [self._dtypes[key] for key in keys]
        with readable_prefix(self._prefix) as path, tf.device("CPU"):
            tensors = tf.raw_ops.RestoreV2(prefix=path, tensor_names=keys, shape_and_slices=whole, dtypes=dtypes)
        return dict(zip(keys, tensors))

    def keys_for(self, labels: Mapping[str, Label], folders: Sequence[str], field: str = "labels") -> dict[str, str]:
        """For each of our own keys, the one in these folders that holds its variable, or else a label to name it by."""
        stored = self.note().get(field)
        if stored is None:  # Version 1 has only the order of the variables.
            return {key: key for key in labels}
        found = match(labels, {key: stored[key] for key in self.keys_in(*folders)})
        lacking = {key: key if label.by_name == key else repr(label.by_name) for key, label in labels.items()}
        return {**lacking, **found}

    def assign(self, pairs: list[tuple[str, tf.Variable]], spare: Collection[str], remedy: str) -> None:
        """Set each variable from its key, or none of them. It is a fault to have `spare` keys."""
        labels = self.note().get("labels", {}) if spare else {}
        faults = []
        for key, variable in pairs:
            there = f"{self._dtypes[key].name}{self._shapes[key]}" if key in self._shapes else "missing"
            here = f"{variable.dtype.name}{variable.shape.as_list()}"
            if there != here:
                faults.append(f"{name_of(variable)} is {here} here, and {key} is {there} there")
        unplaced = [f"{key} ({labels[key][0]!r})" if key in labels else key for key in sorted(spare)]
        # In turns, so that the message shows both sides of a change.
        both = itertools.zip_longest([f"the model has no place for {key}" for key in unplaced], faults)
        faults = [fault for pair in both for fault in pair if fault]
        if faults:
            more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
            raise ValueError(f"The checkpoint {self._prefix} does not fit: {'; '.join(faults[:8])}{more}. {remedy}")
        for key, variable in pairs:  # One at a time, to spare memory.
            variable.assign(self.read([key])[key])


@eager_mode_only
def warm_start(model: Any, checkpoint: Path, names: Mapping[str, Any] | None = None) -> None:
    """Load weights into a model: all that are asked for, or none.

    Example:
        warm_start(model, "run/best")
        warm_start(model, "graph_run", {"fc/weights": "dense/kernel"})

    Args:
        model: As for `create_train_step`.
        checkpoint: A checkpoint's path prefix, or a folder, which stands for its newest.
        names: From names in the checkpoint to the model's variables, or their paths. A graph-mode checkpoint needs
            this. Without it, the whole model is loaded from a checkpoint of `fit`, with the EMA's weights if any.
    """
    prefix, own = as_path(checkpoint), Model(model)
    if not prefix or files.gfile.isdir(prefix) or not files.gfile.exists(f"{prefix}.index"):
        newest = Checkpoints(prefix, {BASENAME: 0}).newest() if prefix and files.gfile.isdir(prefix) else None
        if newest is None:
            raise FileNotFoundError(
                f"There is no TensorFlow checkpoint at {prefix!r}. Keras' own files go to load_weights."
            )
        prefix = newest
    stored = Checkpoint(prefix)
    if names is None:
        note, labels, listed = stored.note(), model_labels(model, own.variables), listed_labels(own.variables)
        was_listed = all(note["labels"][key] == label for key, label in note.get("listed", {}).items())
        if was_listed or labels == listed:  # One side has no layers to go by.
            keys = stored.keys_for(listed, ["model"], "listed")
        else:
            keys = stored.keys_for(labels, ["model"])
        averages = note.get("averages", {})
        pairs = [(averages.get(keys[key], keys[key]), variable) for key, variable in own.variables.items()]
        stored.assign(pairs, set(stored.keys_in("model")) - set(keys.values()), "Give `names` to load a part.")
    else:
        pairs = [(name, _variable_for(meant, list(own.variables.values()))) for name, meant in names.items()]
        stored.assign(pairs, (), "tf.train.list_variables shows what it holds.")
    own.finalize_state()


def _variable_for(meant: Any, variables: list[tf.Variable]) -> tf.Variable:
    if isinstance(meant, str):
        found = [variable for variable in variables if f"/{name_of(variable)}".endswith(f"/{meant}")]
    else:
        found = [variable for variable in variables if variable is as_variable(meant)]
    if len(found) != 1:
        raise ValueError(f"{meant!r} must name one of the model's variables: {list(map(name_of, found or variables))}.")
    return found[0]
