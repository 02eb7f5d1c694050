"""What the two spaces of the behaviour tier share, and the one on given batches, which graph mode has too."""

from __future__ import annotations

from typing import Iterator, Mapping, NamedTuple, Sequence

from trainspec.harness.checker import Checker
from trainspec.harness.invariants.registry import Verdict
from trainspec.harness.target import Target
from trainspec.searching.options import Option, Options, Plan
from trainspec.searching.spaces import updates
from trainspec.searching.spaces.space import constructor_of, keywords
from trainspec.spec.jobs import Job
from trainspec.spec.scenario import Scenario
from trainspec_fixtures import problems


class Drawn(NamedTuple):
    """`problem` is the expression that gives the scenario's."""

    job: Job
    problem: str


class Scenarios:
    all_options: Sequence[Option]
    sizes: Mapping[str, Sequence[float]]

    def __init__(self, target: Target, device: str) -> None:
        self._checker, features = Checker(target, device), target.features
        self.options = Options(self.all_options, self.sizes, features, lambda plan: self.job(plan).features <= features)

    def drawn(self, plan: Plan) -> Drawn:
        raise NotImplementedError

    def job(self, plan: Plan) -> Job:
        return self.drawn(plan).job

    def verdicts(self, plan: Plan, asked: Sequence[str]) -> Iterator[Verdict]:
        return self._checker.verdicts(self.job(plan), asked)

    def statements(self, plan: Plan, checker_arguments: str, invariant: str) -> list[str]:
        job, problem = self.drawn(plan)
        given = {"until_step": job.until_step, "cuts": list(job.cuts), "to": invariant}
        arguments = ", ".join(["scenario", *keywords({name: value for name, value in given.items() if value})])
        return [
            f"scenario = {constructor_of(job.scenario, problem)}",
            f"Checker({checker_arguments}).conforms({arguments})",
        ]


class OnGivenBatches(Scenarios):
    all_options = [
        *updates.OPTIONS,
        Option("repeated_rows", needs="embedding", chance=0.6),
        Option("ref_variables"),
        Option("optimize_loss"),
        Option("resume", range(1, 8), chance=1.5, like="saving crash"),
        Option("several_resumes", range(1, 7), needs="resume"),
    ]
    sizes = {"steps": range(1, 7)}

    def drawn(self, plan: Plan) -> Drawn:
        models = {"repeated_rows": "sequence", "embedding": "distinct_sequence", "batch_norm": "normalized_mlp"}
        model = next((function for name, function in models.items() if name in plan), "mlp")
        cuts = [int(plan["resume"])] if "resume" in plan else []
        if "several_resumes" in plan:
            more, length = divmod(int(plan["several_resumes"]) - 1, 3)
            cuts += [1 + length] + [1] * more
        steps = sum(cuts) + int(plan["steps"])
        if "short_curve" in plan:
            steps += int(plan.get("warmup", 0)) + 1
        scenario = Scenario(
            getattr(problems, model)(), ref_variables="ref_variables" in plan, optimize_loss="optimize_loss" in plan
        )
        length = steps - int(plan.get("warmup", 0)) if "short_curve" in plan else steps
        return Drawn(Job(updates.with_updates(scenario, plan, length), steps, cuts), f"problems.{model}()")
