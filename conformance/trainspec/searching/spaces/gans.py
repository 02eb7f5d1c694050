"""GANs in graph mode, for a target that has trainlib's names: kinds, losses, schedules, update ops and resumes."""

from __future__ import annotations

from typing import Iterator, Sequence

from trainspec.harness.invariants.registry import Verdict
from trainspec.harness.target import Target
from trainspec.searching.options import Option, Options, Plan
from trainspec.searching.spaces.space import source_of
from trainspec.suite.gan_runs import GanChecker, GanRun
from trainspec_fixtures.gans import KINDS

_LOSSES = ("least_squares", "minimax", "modified")
_OPTIONS = [
    *(Option(kind, group="kind", chance=2) for kind in KINDS if kind != "gan"),
    *(Option(loss, group="loss", chance=1.5) for loss in _LOSSES),
    Option("joint", chance=1.5),
    Option("generator_steps", (2, 3, 0), chance=1.5),
    Option("discriminator_steps", (2, 3), chance=1.5),
    Option("regularized", apart="stargan"),
    Option("gradient_penalty", apart="update_ops"),
    # It calls the discriminator for its gradient penalty, and libraries differ on that call's update ops.
    Option("update_ops", apart="stargan", chance=1.5),
    Option("ref_variables"),
    Option("summaries", chance=1.5),
    Option("resume", (1, 2), chance=1.5),
    Option("several_resumes", needs="resume"),
]


class Gans:
    all_options = _OPTIONS

    def __init__(self, target: Target, device: str) -> None:
        self._checker = GanChecker(target, device)

        def is_offered(plan: Plan) -> bool:
            return all(name in target.api for name in self.job(plan).names)

        self.options = Options(_OPTIONS, {"iterations": (1, 2)}, (), is_offered)

    def job(self, plan: Plan) -> GanRun:
        stops = [int(plan["resume"])] if "resume" in plan else []
        stops += [stops[0] + 1] if "several_resumes" in plan else []
        return GanRun(
            kind=next((kind for kind in KINDS if kind in plan), "gan"),
            loss=next((loss for loss in _LOSSES if loss in plan), "wasserstein"),
            schedule="joint" if "joint" in plan else "sequential",
            steps=(int(plan.get("generator_steps", 1)), int(plan.get("discriminator_steps", 1))),
            stops=(*stops, max(stops, default=0) + int(plan["iterations"])),
            regularized="regularized" in plan,
            gradient_penalty="gradient_penalty" in plan,
            update_ops="update_ops" in plan,
            ref_variables="ref_variables" in plan,
            summaries="summaries" in plan,
        )

    def verdicts(self, plan: Plan, asked: Sequence[str]) -> Iterator[Verdict]:
        return self._checker.verdicts(self.job(plan))

    def statements(self, plan: Plan, checker_arguments: str, invariant: str) -> list[str]:
        return [f"GanChecker({checker_arguments}).conforms({source_of(self.job(plan))})"]
