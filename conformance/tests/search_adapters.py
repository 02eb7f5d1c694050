"""The NumPy trainer with few features, and with faults that show only where some of them meet."""

import os
import time

from faulty_trainer import Faulty
from trainspec import Unsupported
from trainspec.spec.jobs import Job
from trainspec.spec.scenario import loading


class Sound(Faulty):
    features = {*"data shuffle drop_last accumulate average clip_norm loss_scale save_by_epoch replicas".split()}  # noqa: SIM905


class ShortCycleNotCombined(Sound):
    def __init__(self):
        super().__init__("short_cycle_not_combined")


class ClipsWhileScaled(Sound):
    def run(self, scenario, until_step, workdir):
        if scenario.clip_norm and scenario.loss_scale:
            scenario = scenario.but(clip_norm=scenario.clip_norm / scenario.loss_scale)
        return super().run(scenario, until_step, workdir)


class TwoFaults(ClipsWhileScaled, ShortCycleNotCombined):
    pass


class IgnoresDropLast(Sound):
    def run(self, scenario, until_step, workdir):
        return super().run(loading(scenario, drop_last=False) if scenario.data else scenario, until_step, workdir)


class SlowAverage(Sound):
    def run(self, scenario, until_step, workdir):
        return super().run(scenario.but(average=scenario.average and scenario.average**0.5), until_step, workdir)


class WrongClipping(Sound):
    """Its fault is wider than that of `ClipsWhileScaled`."""

    def run(self, scenario, until_step, workdir):
        return super().run(scenario.but(clip_norm=scenario.clip_norm and scenario.clip_norm / 2), until_step, workdir)


class Dies(Sound):
    features = {"data", "shuffle", "accumulate", "average"}

    def run(self, scenario, until_step, workdir):
        if scenario.average:
            self.fail()
        return super().run(scenario, until_step, workdir)

    def fail(self):
        os._exit(0)


class Raises(Dies):
    def fail(self):
        raise KeyError("average")


class Hangs(Dies):
    def fail(self):
        time.sleep(1000)


class Refuses(Sound):
    def run(self, scenario, until_step, workdir):
        raise Unsupported("loop")


class ForksAndDies(Dies):
    def fail(self):
        if not os.fork():
            time.sleep(1000)
        os._exit(0)


class DropsNothingAndSlows(IgnoresDropLast):
    def run(self, scenario, until_step, workdir):
        if {"drop_last", "partial_batch"} <= Job(scenario).traits:
            scenario = scenario.but(optimizer=scenario.optimizer._replace(rate=scenario.optimizer.rate / 2))
        return super().run(scenario, until_step, workdir)
