"""Every case of the API tier runs in a graph of its own."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable, Iterator

import pytest
import tensorflow.compat.v1 as tf

from trainspec.harness.target import Api, Target
from trainspec.suite.api.helpers import initialized_session
from trainspec.suite.api.runs import Run


@pytest.fixture
def api(target: Target) -> Api:
    return target.api


@pytest.fixture(autouse=True)
def graph(target: Target) -> Iterator[Any]:
    with tf.Graph().as_default() as default:
        yield default
    tf.summary.FileWriterCache.clear()


@pytest.fixture
def evaluate() -> Callable[..., Any]:
    """Runs fetches once, on freshly initialised variables."""

    def run(fetches: Any, feeds: Any = None) -> Any:
        with initialized_session() as session:
            return session.run(fetches, feeds)

    return run


@pytest.fixture
def logdir(tmp_path: Path) -> str:
    """A directory that does not exist yet."""
    return str(tmp_path / "run")


@pytest.fixture
def entry() -> str:
    """The entry point of `run`, in a case that does not choose its own."""
    return "train"


@pytest.fixture
def run(target: Target, entry: str, logdir: str) -> Run:
    job = Run(target, entry, logdir)
    job.check_supported()
    return job


@pytest.fixture(params=["resource", "ref"])
def resource(request: Any) -> bool:
    """Runs a case for each kind of variable."""
    return bool(request.param == "resource")
