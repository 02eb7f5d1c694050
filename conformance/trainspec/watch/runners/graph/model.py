"""A built graph, with what a runner reads off it."""

from __future__ import annotations

from typing import Callable

import numpy as np
import tensorflow.compat.v1 as tf

from trainspec.watch.recordings.recording import Stream
from trainspec.watch.runners.graph.built import Built
from trainspec.watch.runners.graph.session import Session
from trainspec.watch.runners.graph.sources import find_sources, hidden_sources
from trainspec.watch.runners.graph.streams import seed_streams
from trainspec.watch.runners.graph.structure import ancestors
from trainspec.watch.runners.job import Build


class Model(Built):
    """Attributes:
    sources: The inputs and random ops that can be read and replayed, each with its shape as far as that is known.
    hidden_sources: The names of the others.
    constants: The numeric ones that a step uses, in the order of creation.
    coarsest: The size of an ULP in the 16-bit type that a step computes in, or 0.
    """

    def __init__(self, build: Build, seed: int = 1) -> None:
        super().__init__(build, seed)
        self.build = build
        self.sources, self.hidden_sources = find_sources(self), hidden_sources(self)
        dtypes = {tensor.dtype.base_dtype.name for op in self.ops for tensor in op.outputs}
        self.coarsest = max(map(epsilon, dtypes & {"float16", "bfloat16"}), default=0.0)
        ops = (op for op in self.graph.get_operations() if op.type == "Const" and op in self.ops)
        numeric = (op for op in ops if op.outputs[0].dtype.is_floating or op.outputs[0].dtype.is_integer)
        self.constants = {op.name: tf.make_ndarray(op.get_attr("value")) for op in numeric}

    def session(self, optimised: bool = False, resume: Callable[[Session], None] | None = None) -> Session:
        """Unless `optimised`, reading a source and replaying it give the very same arithmetic."""
        return Session(self, list(self.sources), optimised, resume)

    def saved(self) -> set[str]:
        """The variables that a checkpoint holds. It also sees a saver that was made after the model was built."""
        definition = getattr(self.saver(), "saver_def", None)
        restoring = ancestors([self.graph.get_operation_by_name(definition.restore_op_name)] if definition else [])
        return {name for name, variable in self.variables.items() if variable.op in restoring}

    def seed_hidden_sources(self) -> list[Stream]:
        """Before the first session. Those that it seeds are hidden no longer."""
        streams = seed_streams(self, self.hidden_sources) if self.hidden_sources else []
        self.hidden_sources = sorted(set(self.hidden_sources) - {stream.name for stream in streams})
        return streams


def epsilon(dtype: np.dtype | str) -> float:
    """The relative size of one ULP."""
    if str(dtype) == "bfloat16":
        return 2.0**-7
    return float(np.finfo(dtype).eps) if np.dtype(dtype).kind in "fc" else 0.0
