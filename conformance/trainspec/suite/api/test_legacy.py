"""Checkpoints that tf.contrib wrote on TensorFlow 1.14, and calls that were written for the originals."""

import functools
import shutil

import pytest

from trainspec.spec import sources
from trainspec.spec.comparison import assert_same_trace
from trainspec.spec.golden import unpack
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.spec.signatures import MODULES, differences, signature_of
from trainspec.spec.tolerances import TOLERANCES
from trainspec.suite.api import legacy
from trainspec_fixtures import golden


@requirement("LEGACY-001", CORE, sources.TF_CONTRIB, quick=None)
@pytest.mark.parametrize("kind", legacy.KINDS)
def test_old_checkpoints_resume(api, logdir, kind):
    """A checkpoint written by tf.contrib resumes, under the same variable names, to the trace that it recorded."""
    shutil.copytree(golden.FOLDER / kind, logdir)
    recorded = unpack(golden.load(golden.FOLDER / f"{kind}.npz"))
    trace = legacy.run(api, kind, logdir, legacy.LAST_STEP, resource=True)
    assert set(trace[0].variables) == set(recorded[0].variables)
    assert_same_trace(recorded, trace, TOLERANCES["float32"])


@requirement("LEGACY-002", SAFETY, sources.TF_CONTRIB)
@pytest.mark.parametrize("path", ["", *MODULES], ids=["top", *MODULES])
def test_old_calls_mean_the_same(api, path):
    """Each function has the order of parameters and the plain defaults that it has in tf.contrib or in TF-GAN."""
    module = functools.reduce(getattr, filter(None, path.split(".")), api)
    faults = {}
    for dotted, originals in golden.signatures().items():
        where, _, name = dotted.rpartition(".")
        if where == path and name in module:
            own = signature_of(getattr(module, name))
            faults[dotted] = min((differences(own, original) for original in originals), key=len)
    if not faults:
        raise Unsupported("function of the originals")
    lines = [f"In {name}, {fault}." for name, found in faults.items() for fault in found]
    assert not lines, "\n".join(lines)
