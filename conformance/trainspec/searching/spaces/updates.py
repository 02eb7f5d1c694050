"""The options that decide what an update does, whichever way the batches come."""

from __future__ import annotations

from trainspec.searching.options import Option, Plan
from trainspec.spec.features import MORE_OPTIMIZERS, OPTIMIZERS
from trainspec.spec.scenario import DTYPES, SCHEDULES, Scenario, Schedule
from trainspec.spec.settings import CURVES, EPOCH, UPDATE, Curve
from trainspec.suite.behaviour.scenarios import CLIP, optimizer_of

_FALLING = "linear|polynomial|cosine|cosine_restarts"
_OTHER_OPTIMIZERS = [name for name in (*OPTIMIZERS, *MORE_OPTIMIZERS) if name != "sgd"]
OPTIONS = [
    *(Option(name, group="optimizer") for name in _OTHER_OPTIMIZERS),
    Option("weight_decay", (2.0, 0.5), needs="adamw", chance=0.6),
    Option("no_decay", needs="weight_decay", chance=0.3),
    Option("group_rates"),
    Option("multipliers", (3.0, 0.0)),
    Option("train_only", (0, 1)),
    Option("clip_global_norm", (CLIP, 1.0), group="clipping", chance=1.3),
    Option("clip_norm", (CLIP, 0.5), group="clipping", chance=1.3),
    Option("clip_value", (CLIP / 4, CLIP), group="clipping", chance=1.3),
    Option("schedule", range(len(SCHEDULES)), group="decay"),
    *(Option(kind, (1, 2), group="decay") for kind in CURVES if kind not in ("constant", "plateau")),
    Option("staircase", needs="schedule", chance=0.2),
    # A floor may be under each group's learning rate, or under the one that they are multiples of.
    Option("schedule_window", (0, 1, 2, 3), needs="schedule", apart="group_rates", chance=0.3),
    # Ftrl divides by the learning rate, which is 0 where a warm-up begins and where a curve ends.
    Option("warmup", (2, 1, 3), apart="schedule plateau ftrl"),
    Option("curve_end", needs=_FALLING, chance=0.3),
    Option(
        "short_curve",
        (1, 2, 3),
        needs="linear|polynomial|cosine",
        apart="ftrl",
        unless={"cosine_holds": "cosine"},
        chance=0.3,
    ),
    Option("float64", group="dtype", chance=0.4),
    Option("batch_norm", group="model"),
    Option("embedding", group="model"),
]


def with_updates(scenario: Scenario, plan: Plan, length: int) -> Scenario:
    """`length` is the most that a schedule can count to in the run."""
    names = scenario.problem.trainable
    first = names[0]
    optimizer = optimizer_of(next((name for name in _OTHER_OPTIMIZERS if name in plan), "sgd"))
    subsets = [(first, "output/bias"), ("output/kernel", "output/bias")]
    spared = tuple(name for name in names if name.endswith(("/bias", "/gamma", "/beta")))
    return scenario.but(
        optimizer=optimizer,
        dtype=next((name for name in DTYPES if name in plan), "float32"),
        weight_decay=plan.get("weight_decay", 0.0),
        no_decay=spared if "no_decay" in plan else (),
        group_rates={first: 0.25, "output/bias": 2.0} if "group_rates" in plan else {},
        multipliers={first: plan["multipliers"], "output/kernel": 0.25} if "multipliers" in plan else {},
        train_only=subsets[int(plan["train_only"])] if "train_only" in plan else None,
        schedule=_schedule(plan, optimizer.rate),
        curve=_curve(plan, length),
        **{name: plan.get(name) for name in ("clip_global_norm", "clip_norm", "clip_value")},
    )


def _schedule(plan: Plan, learning_rate: float) -> Schedule | None:
    if "schedule" not in plan:
        return None
    schedule = Schedule(SCHEDULES[int(plan["schedule"])], decay_steps=2, staircase="staircase" in plan)
    windows = [
        schedule._replace(start=1),
        schedule._replace(stop=3),
        schedule._replace(floor=0.75 * learning_rate),
        schedule._replace(start=2, stop=7, floor=0.5 * learning_rate),
    ]
    return windows[int(plan["schedule_window"])] if "schedule_window" in plan else schedule


def _curve(plan: Plan, length: int) -> Curve | None:
    kind = next((kind for kind in CURVES if kind in plan), "constant" if "warmup" in plan else None)
    if kind is None:
        return None
    value = int(plan.get(kind, 1))
    curve = Curve(
        kind,
        length=min(int(plan["short_curve"]), max(length - 1, 1)) if "short_curve" in plan else length,
        warmup=int(plan.get("warmup", 0)),
        end=0.25 if "curve_end" in plan else 0.0,
        unit=EPOCH if "curve_by_epoch" in plan else UPDATE,
    )
    stepped = Curve(kind, warmup=curve.warmup, boundaries=(value, 2 * value + 1), unit=curve.unit)
    return {
        "constant": Curve(kind, warmup=curve.warmup, unit=curve.unit),
        "polynomial": curve._replace(power=value + 1.0),
        "cosine_restarts": curve._replace(length=2, growth=value),
        "piecewise": stepped,
        "interpolated": stepped,
        "plateau": Curve(kind, patience=value),
    }.get(kind, curve)
