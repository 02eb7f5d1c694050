"""Generated mutants of trainlib: a function ignores an optional argument, always or beside another."""

from __future__ import annotations

import ast
import fnmatch
import functools
import inspect
import itertools
import random
from types import CodeType, FunctionType, ModuleType
from typing import Any, Iterator, Mapping, NamedTuple

import trainlib
from trainlib import slim
from trainlib.eager import step
from trainlib.gan import eval, features, losses

_OF_THE_CHIEF = "chief_only_hooks save_* handlers validation* init_* summary_*"
_SIGNALS = ["log_every_n_steps", "number_of_steps", "trace_every_n_steps"]
# Mutants that cannot change a result, by patterns for their names.
WITHOUT_EFFECT = {
    "ignore_learning_train_ignore_live_threads*": "a thread that does not stop is always left behind",
    "ignore_evaluation_evaluation_loop_init*": "there is always a checkpoint to restore",
    "ignore_norms_group_norm_mean_close_to_zero*": "it changes only the rounding",
    "ignore_iterations_*_beside_is_training_action": "inference has no training iterations",
    "ignore_hparams_HParams_model_structure_beside_hparam_def": "hparam_def is always refused",
    "ignore_train_eval_SummaryAtEndHook_log_dir_beside_summary_writer": "the writer is used",
    "ignore_*_gradient_ratio_epsilon_beside_weight_factor": "there is no ratio",
    **{f"ignore_learning_train_{name}_beside_train_step_kwargs": "the caller's signals decide" for name in _SIGNALS},
    "ignore_norms_VBN_beta_*_beside_center": "there is no beta",
    "ignore_norms_VBN_gamma_*_beside_scale": "there is no gamma",
    **{f"ignore_*_train_{name}_beside_is_chief": "it is for the chief" for name in _OF_THE_CHIEF.split()},
}


class Argument(NamedTuple):
    function: Any
    name: str
    default: Any
    # The argument whose presence makes the function ignore this one.
    beside: Argument | None = None

    @property
    def label(self) -> str:
        partner = f", beside {self.beside.name}" if self.beside else ""
        return f"{self.function.__qualname__.replace('.__init__', '')}({self.name}{partner})"

    @property
    def mutant_name(self) -> str:
        module = self.function.__module__.rpartition(".")[2]
        function = self.function.__qualname__.replace(".__init__", "").replace(".", "_")
        return f"ignore_{module}_{function}_{self.name}" + (f"_beside_{self.beside.name}" if self.beside else "")

    @property
    def needed(self) -> frozenset[str]:
        """The arguments that a call must give for the mutant to show, by the names of their own mutants."""
        return frozenset(one.mutant_name for one in (self._replace(beside=None), self.beside) if one)

    @property
    def why_without_effect(self) -> str:
        return next((why for names, why in WITHOUT_EFFECT.items() if fnmatch.fnmatch(self.mutant_name, names)), "")

    def is_given(self, values: Mapping[str, Any]) -> bool:
        value = values[self.name]
        return value is not self.default and not (isinstance(value, (int, float, str)) and value == self.default)


def graph_and_eager_api() -> ModuleType:
    """trainlib as a target, without the variants of `fit`, which no mutant of an argument needs."""
    vars(trainlib)["eval"] = eval
    return trainlib


def _public_functions() -> Iterator[FunctionType]:
    for module in (trainlib, step, slim.learning, slim.evaluation, eval, features, losses, losses.wargs):
        for name, value in vars(module).items():
            members = (
                vars(value).items() if isinstance(value, type) and not issubclass(value, tuple) else [(name, value)]
            )
            for member_name, member in members:
                function = inspect.unwrap(getattr(member, "__func__", member))
                public = not name.startswith("_") and (member_name == "__init__" or not member_name.startswith("_"))
                defined_here = str(getattr(function, "__module__", "")).startswith(module.__name__)
                if public and defined_here and isinstance(function, FunctionType):
                    yield function


@functools.lru_cache(maxsize=None)
def optional_arguments() -> dict[str, Argument]:
    """By the name of their mutant."""
    arguments = [
        Argument(function, parameter.name, parameter.default)
        for function in _public_functions()
        for parameter in inspect.signature(function).parameters.values()
        # A loss on a model shows the signature of its loss on tensors, and only passes the arguments on.
        if parameter.default is not parameter.empty and parameter.name in function.__code__.co_varnames
    ]
    return {argument.mutant_name: argument for argument in arguments}


@functools.lru_cache(maxsize=None)
def argument_pairs() -> dict[str, Argument]:
    """Each optional argument beside each other one of its function, by the name of their mutant."""
    both = itertools.permutations(optional_arguments().values(), 2)
    pairs = (one._replace(beside=other) for one, other in both if one.function is other.function)
    return {pair.mutant_name: pair for pair in pairs}


def sampled_pairs(seed: int) -> dict[str, Argument]:
    """Each argument beside one other."""
    groups = itertools.groupby(argument_pairs().values(), key=lambda pair: pair._replace(beside=None).mutant_name)
    chosen = (random.Random(f"{seed} {name}").choice(list(pairs)) for name, pairs in groups)
    return {pair.mutant_name: pair for pair in chosen}


def prepend(function: FunctionType, source: str) -> None:
    """Put statements at the start of a function, in place, so that every reference to it is affected."""
    old = function.__code__
    tree = ast.parse(inspect.getsource(inspect.getmodule(function) or function))
    (definition,) = (
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
        and old.co_firstlineno == min([node.lineno, *(d.lineno for d in node.decorator_list)])
    )
    definition.body[:0] = ast.parse(source).body
    pending = [compile(tree, old.co_filename, "exec")]
    while (pending[0].co_name, pending[0].co_firstlineno) != (old.co_name, old.co_firstlineno):
        pending += [constant for constant in pending.pop(0).co_consts if isinstance(constant, CodeType)]
    function.__code__ = pending[0]


def ignore(argument: Argument) -> None:
    def value(values: Mapping[str, Any]) -> Any:
        return values[argument.name] if argument.beside and not argument.beside.is_given(values) else argument.default

    argument.function.__globals__["_mutated_value"] = value
    prepend(argument.function, f"{argument.name} = _mutated_value(locals())")
