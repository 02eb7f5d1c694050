"""Metrics: their running means, and whether higher or lower is better."""

from __future__ import annotations

import collections
import re
from typing import Mapping

import numpy as np

from trainlib.core.arguments import is_number
from trainlib.core.messages import CONSOLE, IterationMessage

EXAMPLES = "examples"

_LOWER_IS_BETTER = (
    "loss|losses|cost|error|errors|err|mse|rmse|mae|mape|msle|nll|cross_?entropy|xent|bce|hinge|logcosh|"
    "perplexity|ppl|wer|cer|eer|fid|divergence|distance"
)
_HIGHER_IS_BETTER = (
    "accuracy|acc|precision|recall|sensitivity|specificity|f1|f_?beta|auc|auroc|auprc|m?io_?u|jaccard|dice|m?ap|"
    "bleu|rouge|psnr|ssim|ndcg|mrr|mcc|r2|reward"
)
# They may follow a metric's name and leave it that metric, as in "f1_macro".
_QUALIFIERS = (
    "score|coef|coeff|coefficient|index|mean|avg|macro|micro|weighted|top|k|val|valid|validation|test|eval|ema"
)
# As in "neg_loss" or "accuracy_drop", which are no longer the metric that they name.
_DERIVED = "neg|negative|negated|minus|inv|inverse|no|non|not|free|drop|gap|gain|reduction|improvement|delta|diff|std"


def mode_of(name: str, mode: str | None) -> str:
    """Whether a metric is best at its "min" or its "max": `mode` if given, else as the name says beyond doubt."""
    if mode in ("min", "max"):
        return mode
    if mode is not None:
        raise ValueError(f'mode must be "min" or "max", not {mode!r}.')
    words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z][a-z])", "_", name.partition("@")[0]).lower()
    words = re.split("_(?:at|to|per)_", words)[0]  # "fpr_at_95_recall" is no recall.

    def has(choices: str) -> bool:
        return bool(re.search(rf"(^|_)({choices})\d*(_|$)", words))

    # The last word says what it is: "dice_loss" is no dice, and "loss/dice" may be either.
    higher = bool(re.search(rf"(^|_)({_HIGHER_IS_BETTER})\d*(_({_QUALIFIERS})?\d*)*$", words))
    lower = has(_LOWER_IS_BETTER)
    if lower == higher or has(_DERIVED) or re.search(r"(^|[\W_])(1 ?[-/]|-)", name):
        raise ValueError(f'Cannot tell whether a higher or a lower {name!r} is better. Pass mode="max" or mode="min".')
    return "min" if lower else "max"


class MeanScores:
    """The mean of each CONSOLE value. An "examples" output weights its iteration, for batches of unequal size."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = collections.defaultdict(float)
        self._weights: dict[str, float] = collections.defaultdict(float)

    def add(self, message: IterationMessage) -> None:
        shown, examples = message.output_for(CONSOLE), message.output_for(EXAMPLES)
        weight = float(examples) if is_number(examples) and examples > 0 else 1.0
        if not isinstance(shown, Mapping):
            return
        for name, value in shown.items():
            if np.asarray(value).dtype.kind in "fiub":
                self._totals[name] += weight * float(np.mean(value))
                self._weights[name] += weight

    def means(self) -> dict[str, float]:
        return {name: total / self._weights[name] for name, total in self._totals.items()}
