"""Scenarios with `data`: the framework's own loader, accumulation, replicas, validation, stopping and crashes.

Sizes are built up from whole accumulation cycles of whole batches. Whatever does not divide evenly is then an option of
its own, which shrinking can take away.
"""

from __future__ import annotations

import math
import random
from typing import NamedTuple

from trainspec.harness.target import Target
from trainspec.searching.options import Option, Plan
from trainspec.searching.spaces import updates
from trainspec.searching.spaces.behaviour import Drawn, Scenarios
from trainspec.spec.dialects import complete
from trainspec.spec.jobs import Job
from trainspec.spec.scenario import Scenario
from trainspec.spec.settings import BATCH, EPOCH, SEEDINGS, UNITS, Data, Every, Rivals, Stopping, Validation
from trainspec_fixtures import tables
from trainspec_fixtures.problems import Problem

_BY_A_METRIC = "stopping|keep_best|restore_best|plateau"
# Trainers differ on whether these count an update that an overflow has skipped.
_BY_UPDATES = "step_limit request_stop save_by_update validate_by_update"
_BESIDE_AN_MLP = "model dropout tied activity_penalty overflow"
_EXTRAS = "weight_decay group_rates multipliers train_only clipping decay warmup dtype weight_penalty non_negative"
_EXTRAS += " average scaling saving validation step_limit log_every replicas batches_per_epoch"
_OPTIONS = [
    *updates.OPTIONS,
    Option("mixed_bfloat16", group="dtype", chance=0.2),
    Option("bfloat16", group="dtype", chance=0.2),
    Option("shuffle"),
    Option("drop_last"),
    Option("augment", chance=0.6),
    Option("partial_batch", (1, 2, 3)),
    Option("batches_per_epoch", (1, 0, 2, 5), apart="partial_batch", chance=0.7),
    Option("accumulate", (2, 3, 4)),
    Option("short_cycle", (1, 2, 3), needs="accumulate"),
    # Whether replicas share their batch statistics is each trainer's choice.
    Option("replicas", apart="batch_norm", chance=0.3),
    Option("uneven_shards", (-1, 1), needs="replicas partial_batch", chance=0.1),
    *(Option(seeding, group="seeding", needs="replicas", chance=0.07) for seeding in SEEDINGS[1:]),
    Option("dropout", apart="embedding"),
    Option("tied", apart="embedding", chance=0.5),
    Option("frozen_statistics", needs="batch_norm", chance=0.3),
    Option("masked_batch_norm", (0, 1), apart=f"{_BESIDE_AN_MLP} replicas validation", chance=0.15),
    Option("weight_penalty"),
    Option("activity_penalty", apart="embedding", chance=0.6),
    Option("non_negative", chance=0.6),
    Option("average", (0.75, 0.5)),
    Option("loss_scale", (1024.0, 2.0), group="scaling", apart="mixed_bfloat16 bfloat16"),
    Option("skip_overflows", group="scaling"),
    Option("step_limit", (0, 1, 2, 3), chance=0.6),
    Option("request_stop", (0, 1, 2, 3), chance=0.4),
    Option("log_every", chance=0.6),
    Option("log_interval", (2, 3), needs="log_every", chance=0.7),
    *(Option(f"save_by_{unit}", group="saving", chance=0.3) for unit in UNITS),
    Option("saving_interval", (2, 3), needs="saving", chance=0.8, like="mid_epoch_crash"),
    *(Option(f"validate_by_{unit}", group="validation", unless={"validate_with_average": "average"}) for unit in UNITS),
    Option("validation_interval", (2, 3), needs="validation"),
    Option("partial_validation_batch", (6, 7, 5), needs="validation", chance=0.6),
    Option("shuffled_validation", needs="validation", chance=0.4),
    Option("plateau", (1, 2), group="decay", needs="validation", chance=3),
    Option("curve_by_epoch", needs="linear|polynomial|cosine|cosine_restarts|piecewise|interpolated", chance=0.5),
    Option("stopping", (1, 2, 3), needs="validation"),
    Option("min_delta", (4.5, 12.5), needs="stopping", chance=0.3),
    Option("keep_best", needs="validation", chance=0.7),
    Option("restore_best", needs="validation", chance=0.5, like="keep_best"),
    Option("higher_is_better", needs=_BY_A_METRIC, chance=0.5),
    Option("tied_metrics", needs=_BY_A_METRIC, chance=0.3),
    Option("nan_metric", (1, 2), needs=_BY_A_METRIC, chance=0.15),
    Option("first_nan_metric", needs="nan_metric", chance=0.1),
    Option("overflow", (0, 3, 9), needs="scaling", apart=f"model {_BY_UPDATES} {_BY_A_METRIC}", chance=0.6),
    Option("crash", (1, 2, 3, 0), needs="saving", unless={"resume_scores": _BY_A_METRIC}),
    Option("mid_epoch_crash", range(1, 12), needs="crash", chance=0.8),
    Option("several_resumes", range(18), needs="crash", chance=0.4),
    # What a second fit, or a GAN's two networks, make of the rest of the machinery is each trainer's choice.
    Option("second_fit", needs="request_stop", apart=f"{_EXTRAS} optimizer", chance=0.1),
    Option(
        "rivals", range(4), apart=f"{_EXTRAS} {_BESIDE_AN_MLP} masked_batch_norm accumulate request_stop", chance=0.3
    ),
]
_RATIOS = Rivals(1, 1), Rivals(2, 1), Rivals(1, 2), Rivals(3, 2)
# With fewer, beside those that patience lets pass, a metric decides little.
_FEWEST_VALIDATIONS = 3


class _Timeline(NamedTuple):
    """How long a run is. `length` is an epoch's micro-batches, and `updates_at` has the micro-batch of each update."""

    epochs: int
    length: int
    updates_at: list[int]

    def places(self, every: Every, updates: int) -> list[int]:
        """Where an interval comes round, before a run's last update."""
        end = self.updates_at[updates - 1]
        places = {EPOCH: range(self.length, end + 1, self.length), BATCH: range(1, end + 1)}.get(every.unit)
        return list((self.updates_at[:updates] if places is None else places)[every.n - 1 :: every.n])


class Loops(Scenarios):
    all_options = _OPTIONS
    sizes = {
        "share": (2, 3, 4),
        "cycles": (1, 2, 3, 4),
        "epochs": (1, 2, 3, 4),
        "seed": (0, 1, 7),
        "metrics": range(12),
    }

    def __init__(self, target: Target, device: str) -> None:
        self._carries = complete(target.dialect)["short_window"] == "carried"
        super().__init__(target, device)

    def drawn(self, plan: Plan) -> Drawn:
        saving, validating = _interval(plan, "save", "saving"), _interval(plan, "validate", "validation")
        if validating and validating.unit == BATCH and _goes_by_a_metric(plan):
            # Trainers differ on whether weights that have not changed can have a new metric.
            validating = validating._replace(n=validating.n + int(plan.get("accumulate", 1)) - 1)
        timeline, updates_made = self._timeline(plan, validating)
        epochs, length, _ = timeline
        batch_size, examples = _examples(plan, length)
        problem, expression = _problem(plan, examples)
        data = Data(
            batch_size,
            None if "step_limit" in plan else epochs,
            seed=int(plan["seed"]),
            accumulate=int(plan.get("accumulate", 1)),
            batches_per_epoch=length if "batches_per_epoch" in plan else None,
            seeding=next((name for name in SEEDINGS if name in plan), SEEDINGS[0]),
            shuffle="shuffle" in plan,
            drop_last="drop_last" in plan,
            augment="augment" in plan,
        )
        scenario = Scenario(
            problem,
            data=data,
            replicas=2 if "replicas" in plan else 1,
            saving=saving,
            validation=validating and _validation(plan, validating, timeline),
            stopping=Stopping(_patience(plan), plan.get("min_delta", 0.0)) if "stopping" in plan else None,
            request_stop=updates_made if "request_stop" in plan else None,
            log_every=int(plan.get("log_interval", 1)) if "log_every" in plan else None,
            loss_scale=plan.get("loss_scale"),
            average=plan.get("average"),
            non_negative=(problem.trainable[0],) if "non_negative" in plan else (),
            rivals=_RATIOS[int(plan["rivals"])] if "rivals" in plan else None,
        ).but(
            **{name: 0.125 for name in ("weight_penalty", "activity_penalty") if name in plan},
            **{name: True for name in ("keep_best", "restore_best", "second_fit", "skip_overflows") if name in plan},
        )
        scenario = updates.with_updates(scenario, plan, epochs if "curve_by_epoch" in plan else epochs * length)
        if "frozen_statistics" in plan:
            trained = tuple(name for name in scenario.trained if not name.startswith("norm/"))
            scenario = scenario.but(frozen_statistics=True, train_only=trained)
        limit = len(timeline.updates_at) - _rest(plan, "step_limit") if "step_limit" in plan else None
        return Drawn(Job(scenario, limit, _cuts(plan, timeline)), expression)

    def _timeline(self, plan: Plan, validating: Every | None) -> tuple[_Timeline, int]:
        """One that is long enough for each option to matter, and the updates that are made unless patience runs out."""
        accumulate = int(plan.get("accumulate", 1))
        length = int(plan["cycles"]) * accumulate + min(int(plan.get("short_cycle", 0)), accumulate - 1)
        length = max(length, 2) if "mid_epoch_crash" in plan else length
        epochs = int(plan["epochs"]) + sum(name in plan for name in ("crash", "several_resumes", "request_stop"))
        if "short_curve" in plan:
            epochs = max(epochs, int(plan["short_curve"] + plan.get("warmup", 0)) + 1)
        wanted = int(validating is not None)
        if _goes_by_a_metric(plan):
            wanted = _FEWEST_VALIDATIONS + _patience(plan)
        while True:
            places = range(1, epochs * length + 1)
            if self._carries:
                ends = [place for place in places if place % accumulate == 0]
            else:
                ends = [place for place in places if ((place - 1) % length + 1) % accumulate == 0 or not place % length]
            timeline = _Timeline(epochs, length, ends)
            made = len(ends) - _rest(plan, "step_limit") - ("request_stop" in plan) - _rest(plan, "request_stop")
            # Whether a run that is stopped validates at its very end is each trainer's choice.
            is_stopped = "step_limit" in plan or "request_stop" in plan
            if made > 0 and len(timeline.places(validating or Every(), made)) >= wanted + (wanted and is_stopped):
                return timeline, made
            epochs += 1


def _rest(plan: Plan, name: str) -> int:
    """The updates by which a limit comes before an epoch's end."""
    return int(plan.get(name, 0) % plan["cycles"])


def _patience(plan: Plan) -> int:
    """A run that stopped at a first metric of NaN would have no best weights, and may refuse to load any."""
    return max(int(plan["stopping"]), 1 + ("first_nan_metric" in plan)) if "stopping" in plan else 0


def _goes_by_a_metric(plan: Plan) -> bool:
    return any(name in plan for name in _BY_A_METRIC.split("|"))


def _interval(plan: Plan, verb: str, noun: str) -> Every | None:
    count = int(plan.get(f"{noun}_interval", 1))
    return next((Every(count, unit) for unit in UNITS if f"{verb}_by_{unit}" in plan), None)


def _examples(plan: Plan, length: int) -> tuple[int, int]:
    """The batch size, and the size of a table that gives so many micro-batches."""
    replicas = 2 if "replicas" in plan else 1
    # Batch statistics need two examples.
    fewest = 2 if "batch_norm" in plan or "rivals" in plan else 1
    share = max(int(plan["share"]), fewest + ("partial_batch" in plan))
    batch_size, batches = share * replicas, length + int(plan.get("batches_per_epoch", 0))
    if "partial_batch" not in plan:
        return batch_size, batches * batch_size
    last = replicas * min(fewest + int(plan["partial_batch"]) - 1, share - 1)
    if "drop_last" in plan:  # Padding could fill a batch that lacks only one example.
        return batch_size, batches * batch_size + last - ("uneven_shards" in plan)
    return batch_size, (batches - 1) * batch_size + last + int(plan.get("uneven_shards", 0))


def _problem(plan: Plan, examples: int) -> tuple[Problem, str]:
    """With the expression that gives it."""
    arguments: list[object] = [examples]
    options = (
        {"held_out": int(plan.get("partial_validation_batch", 8))} if _interval(plan, "validate", "validation") else {}
    )
    if "masked_batch_norm" in plan:
        name, arguments = "grids", [examples, bool(plan["masked_batch_norm"])]
    elif "rivals" in plan or "embedding" in plan:
        name = "gan" if "rivals" in plan else "tokens"
    else:
        name, arguments = "mlp", [examples, *(layer for layer in ("tied", "batch_norm", "dropout") if layer in plan)]
    problem = getattr(tables, name)(*arguments, **options)
    expression = f"tables.{name}({', '.join([*map(repr, arguments), *(f'{k}={v}' for k, v in options.items())])})"
    if "overflow" not in plan:
        return problem, expression
    example = int(plan["overflow"]) % examples
    return tables.overflowing(problem, example), f"tables.overflowing({expression}, {example})"


def _validation(plan: Plan, every: Every, timeline: _Timeline) -> Validation:
    validation = Validation(every, shuffle="shuffled_validation" in plan)
    if not _goes_by_a_metric(plan):
        return validation
    places = timeline.places(every, len(timeline.updates_at))
    after = sorted({max(sum(at <= place for at in timeline.updates_at), 1) for place in places})
    # Whole numbers, so that no gain is near a `min_delta`. They fall a little, so that some runs go on for long.
    rng = random.Random(int(plan["metrics"]))
    costs: list[float] = []
    while len(costs) < len(after):
        cost = rng.randrange(40) - 3 * len(costs)
        costs += [cost] if cost not in costs else []
    if "tied_metrics" in plan:
        costs[1::2] = [min(costs[:at]) for at in range(1, len(costs), 2)]
    if "nan_metric" in plan:
        costs.insert(0 if "first_nan_metric" in plan else int(plan["nan_metric"]), math.nan)
    sign = -1 if "higher_is_better" in plan else 1
    # A metric is scripted for each update, and is that of the next validation.
    scores = [sign * costs[sum(each < number for each in after)] for number in range(1, after[-1] + 1)]
    return validation._replace(scores=tuple(scores), mode="max" if sign < 0 else "min")


def _cuts(plan: Plan, timeline: _Timeline) -> list[int]:
    if "crash" not in plan:
        return []
    epochs, length, _ = timeline
    is_mid_epoch = "mid_epoch_crash" in plan
    if is_mid_epoch:
        cuts = [int(plan["crash"]) % epochs * length + 1 + (int(plan["mid_epoch_crash"]) - 1) % (length - 1)]
    else:
        cuts = [(1 + (int(plan["crash"]) - 1) % (epochs - 1)) * length]
    if "several_resumes" in plan:
        rng = random.Random(int(plan["several_resumes"]))
        count = 1 + int(plan["several_resumes"]) // 6
        cuts += [rng.randint(1, 2 * length) if is_mid_epoch else length for _ in range(count)]
    return cuts
