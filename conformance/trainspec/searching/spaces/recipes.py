"""Recipes for a trainer's own language model: lengths, padding, packing, masks, splits, LoRA and resumes."""

from __future__ import annotations

import random
from typing import Iterator, Sequence

from trainspec.harness.invariants.registry import Verdict
from trainspec.harness.parity import Parity
from trainspec.harness.target import Target
from trainspec.searching.options import Option, Options, Plan
from trainspec.searching.spaces.space import constructor_of, keywords, source_of
from trainspec.spec.recipes import CHOICES, FIRST_WORD, VOCABULARY, Example, Recipe, RecipeJob

_OPTIONS = [
    Option("unequal_lengths", range(6), chance=2),
    Option("no_prompts", chance=0.6),
    Option("several_updates", (2, 3)),
    Option("adamw"),
    Option("clip_global_norm"),
    Option("accumulate", (2, 3, 4)),
    Option("replicas", chance=0.5),
    Option("dtype_bfloat16", chance=0.3),
    Option("padding_left", group="padding"),
    Option("padding_packed", group="padding"),
    Option("pad_to", (1, 4), apart="padding_packed"),
    Option("pad_with_eos"),
    *(Option(f"{name}_{one}", group=name) for name in ("attention", "checkpointing") for one in CHOICES[name][1:]),
    Option("dropout", chance=0.4),
    Option("tied"),
    Option("lora_linear", group="lora"),
    Option("lora_dora", group="lora"),
    Option("lora_embedding", group="lora", apart="tied"),
    Option("lora_tied_embedding", group="lora", needs="tied"),
    Option("afterwards_reload", group="afterwards", chance=0.6),
    Option("afterwards_merge", group="afterwards", needs="lora", chance=0.6),
    Option("temperature", (0.5, 2.0)),
    Option("stop_at", (1, 2), needs="several_updates"),
    Option("several_resumes", needs="stop_at", chance=0.3),
    Option("reshard", needs="stop_at replicas", chance=0.3),
]
_SIZES = {"batch_size": (1, 2, 3), "prompt": (1, 2, 5), "completion": (1, 2, 3, 7, 12)}


class Recipes:
    all_options = _OPTIONS

    def __init__(self, target: Target, device: str) -> None:
        self._parity, self._features = Parity(target, device), target.features
        # Only completions can do without a prompt, and only rollouts have a temperature.
        meaningless = {"no_prompts": "completions", "temperature": "rollouts"}
        options = [one for one in _OPTIONS if one.name not in meaningless or meaningless[one.name] in self._features]
        self.options = Options(options, _SIZES, self._features, lambda plan: self.job(plan).features <= self._features)

    def job(self, plan: Plan) -> RecipeJob:
        replicas, accumulate = 2 if "replicas" in plan else 1, int(plan.get("accumulate", 1))
        batch_size = max(int(plan["batch_size"]), 2 if "unequal_lengths" in plan and replicas * accumulate == 1 else 1)
        examples = self._examples(plan, batch_size * replicas * accumulate)
        longest = max(len(one.prompt) + max(len(one.completion), len(one.rejected)) + 1 for one in examples)
        chosen = {name: one for name, values in CHOICES.items() for one in values if f"{name}_{one}" in plan}
        updates = int(plan.get("several_updates", 1)) + ("several_resumes" in plan)
        recipe = Recipe(examples, updates, replicas=replicas, accumulate=accumulate).but(
            **chosen,
            **{name: True for name in ("pad_with_eos", "dropout", "tied") if name in plan},
            sharded=replicas > 1 and "sharded" in self._features,
            temperature=plan.get("temperature", 1.0),
            pad_to=longest + int(plan["pad_to"]) if "pad_to" in plan else None,
            logits="afterwards" in chosen,
        )
        if "lora_embedding" in plan:
            recipe = recipe.but(tied=False)
        if "clip_global_norm" in plan:  # Far below the gradient's norm, so that the update shows which norm was taken.
            recipe = recipe.but(clip_global_norm=2.0**-4, learning_rate=1.0)
        if "adamw" in plan:
            recipe = recipe.but(optimizer="adamw", learning_rate=2.0**-6)
        if "stop_at" not in plan:
            return RecipeJob([recipe])
        first = min(int(plan["stop_at"]), int(plan["several_updates"]) - 1)
        stops = [first, first + 1] if "several_resumes" in plan else [first]
        earlier = [recipe.but(stop_at=stop, afterwards=None, logits=False) for stop in stops]
        return RecipeJob([*earlier, recipe.but(replicas=1) if "reshard" in plan else recipe])

    def _examples(self, plan: Plan, count: int) -> list[Example]:
        rng = random.Random(int(plan.get("unequal_lengths", 0)))
        prompt, completion = 0 if "no_prompts" in plan else int(plan["prompt"]), int(plan["completion"])
        lengths = [(prompt, completion)] * count
        if "unequal_lengths" in plan:
            # The last has more targets than any other, so no split is even.
            lengths = [(rng.randint(min(prompt, 1), prompt), rng.randint(1, completion)) for _ in range(count - 1)]
            lengths.append((prompt, completion + 2))

        def tokens(length: int) -> tuple[int, ...]:
            return tuple(rng.randrange(FIRST_WORD, VOCABULARY) for _ in range(length))

        rejected = [length if "preferences" in self._features else 0 for _, length in reversed(lengths)]
        return [Example(*map(tokens, (*pair, other))) for pair, other in zip(lengths, rejected)]

    def verdicts(self, plan: Plan, asked: Sequence[str]) -> Iterator[Verdict]:
        return self._parity.verdicts(self.job(plan), asked)

    def statements(self, plan: Plan, checker_arguments: str, invariant: str) -> list[str]:
        *earlier, recipe = self.job(plan).segments
        examples = "".join(f"    {source_of(example)},\n" for example in recipe.examples)
        fields = ("stop_at", "replicas", "afterwards", "logits")
        changes = ({n: getattr(one, n) for n in fields if getattr(one, n) != getattr(recipe, n)} for one in earlier)
        arguments = [*(f"recipe.but({', '.join(keywords(each))})" for each in changes), "recipe"]
        if invariant:
            arguments.append(f"to={invariant!r}")
        return [
            f"examples = [\n{examples}]",
            f"recipe = {constructor_of(recipe, 'examples')}",
            f"Parity({checker_arguments}).conforms({', '.join(arguments)})",
        ]
