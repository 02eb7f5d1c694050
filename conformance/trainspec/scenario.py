"""What the behaviour tier asks of an adapter, and what it gets back.

`ALL_FEATURES` describes every feature, by name. `FEATURES` and `OPTIMIZERS` are the parts that graph mode has. They
never grow, since an adapter may declare all of them.
"""

from trainspec.spec.events import Step
from trainspec.spec.features import FEATURES as ALL_FEATURES
from trainspec.spec.features import OPTIMIZERS
from trainspec.spec.scenario import Adapter, Optimizer, Scenario, Schedule

_IN_GRAPH_MODE = """
    batch_norm clip_global_norm clip_norm embedding float64 ftrl multipliers optimize_loss ref_variables resume schedule
    schedule_window train_only
""".split()  # noqa: SIM905
FEATURES = {name: ALL_FEATURES[name] for name in _IN_GRAPH_MODE}

__all__ = ["ALL_FEATURES", "FEATURES", "OPTIMIZERS", "Adapter", "Optimizer", "Scenario", "Schedule", "Step"]
