"""Says which variable is which, so that a checkpoint fits a model whatever the order of the lines that built it.

Keras' own names will not do, since it numbers them across a process. So a label is the path of attributes to a
variable, such as `encoder/blocks/Dense.1/kernel`.
"""

from __future__ import annotations

import collections
import re
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

import tensorflow as tf

from trainlib.core._tf import as_variable
from trainlib.eager.model import name_of

# Where Keras and TensorFlow list an object's parts a second time, in the order of their assignment.
_BOOKKEEPING = re.compile(
    r"_(self_(tracked_trackables|unconditional_\w+|saveable_object_factories)|layers|(non_)?trainable_variables|variables"
    r"|seed_generators|metrics|functional|(operations|nodes)(_by_depth)?|(in|out)bound_nodes)"
)


class Label(NamedTuple):
    """The two differ for an entry of a list that has been given a name, such as a layer of a functional model."""

    by_name: str
    by_place: str

    def then(self, later: Label | str) -> Label:
        steps = (later, later) if isinstance(later, str) else later
        return Label(*(f"{path}/{step}" if path else step for path, step in zip(self, steps)))


_ROOT = Label("", "")


def model_labels(model: object, variables: Mapping[str, tf.Variable]) -> dict[str, Label]:
    """By key. A list of one model is that model."""
    while isinstance(model, (list, tuple)) and len(model) == 1 and not _is_variable(model[0]):
        model = model[0]
    found = dict(_walk([model] if _is_variable(model) else model, _ROOT))
    unreached = [variable for variable in variables.values() if id(variable) not in found]
    found.update(_walk(unreached, _ROOT.then("weights")))
    return unique({key: found[id(variable)] for key, variable in variables.items()})


def listed_labels(variables: Mapping[str, tf.Variable]) -> dict[str, Label]:
    """Those that the variables have in a bare list, without their layers."""
    return model_labels(list(variables.values()), variables)


def optimizer_labels(
    optimizer: tf.keras.optimizers.Optimizer, owners: Mapping[int, Label], is_alone: bool
) -> dict[int, Label]:
    """By `id`: the optimizer's class, the attribute that holds the variable, and the weight that it belongs to."""
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    weights = [owners.get(id(as_variable(weight)), _ROOT) for weight in inner._trainable_variables]
    by_path = {getattr(weight, "path", None): label for weight, label in zip(inner._trainable_variables, weights)}
    # One of several optimizers is known by its first weight. The only one may resume on other weights.
    kind, first = _ROOT.then(type(inner).__name__), _ROOT if is_alone else Label(*map(min, zip(*weights)))
    found = {}
    wrapper = [] if inner is optimizer else [(f"loss_scale/{name}", value) for name, value in _attributes(optimizer)]
    for name, value in [*wrapper, *_attributes(inner)]:
        if isinstance(value, Mapping):
            entries = [(by_path.get(key), each) for key, each in value.items()]
        elif isinstance(value, (list, tuple)):
            entries = list(zip(weights, value)) if len(value) == len(weights) else []
        else:
            entries = [(first, value)]
        found.update({id(as_variable(each)): kind.then(name).then(owner) for owner, each in entries if owner})
    # State that is kept in some other way has only its place, which holds while the weights keep their order.
    order = Label(*(str(tf.strings.to_hash_bucket_fast(" ".join(way), 2**31).numpy()) for way in zip(*weights)))
    variables = enumerate(map(as_variable, optimizer.variables))
    return {id(each): found.get(id(each)) or kind.then(order).then(str(place)) for place, each in variables}


def match(own: Mapping[str, Label], stored: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The stored key for each of our own that has one. Names decide if they all agree, and otherwise places do."""
    by_name, by_place = ({label[way]: key for key, label in stored.items()} for way in (0, 1))
    if all(label.by_name in by_name for label in own.values()):
        return {key: by_name[label.by_name] for key, label in own.items()}
    placed = {key: by_place[label.by_place] for key, label in own.items() if label.by_place in by_place}
    # A name that both have must not have moved.
    return {key: there for key, there in placed.items() if by_name.get(own[key].by_name, there) == there}


def _walk(top: object, path: Label) -> Iterator[tuple[int, Label]]:
    """Each variable's `id`, with the shortest path to it. An attribute thus beats a list that holds the same layer."""
    waiting, seen = collections.deque([(top, path)]), {}
    while waiting:
        part, path = waiting.popleft()
        if _is_variable(part):
            part = as_variable(part)
        if id(part) not in seen:
            seen[id(part)] = part  # Held, so that its id is not used again.
            if _is_variable(part):
                yield id(part), path
            waiting.extend((child, path.then(step)) for step, child in _children(part))


def _children(part: object) -> Iterator[tuple[Label | str, object]]:
    if isinstance(part, Mapping):
        yield from sorted(((str(key), value) for key, value in part.items()), key=lambda pair: pair[0])
    elif isinstance(part, tuple) and hasattr(part, "_asdict"):
        yield from _children(part._asdict())
    elif isinstance(part, (list, tuple)):
        yield from _entries(part)
    elif isinstance(part, (tf.keras.layers.Layer, tf.Module, tf.keras.random.SeedGenerator, tf.random.Generator)):
        if isinstance(part, (tf.keras.Sequential, tf.keras.Function)):
            yield from _entries(part.layers)
        yield from _attributes(part)


def _attributes(part: object) -> list[tuple[str, object]]:
    """Without leading underscores, which Keras' releases add and drop."""
    names = sorted(name for name in vars(part) if not _BOOKKEEPING.fullmatch(name))
    return [(name.lstrip("_"), vars(part)[name]) for name in names]


def _entries(parts: Iterable[object]) -> Iterator[tuple[Label, object]]:
    """A place counts among those of one class, so that a new Dropout layer moves no Dense one."""
    counts: collections.Counter[str] = collections.Counter()

    def numbered(name: str) -> str:
        counts[name] += 1
        return f"{name}.{counts[name] - 1}"

    for part in parts:
        if _is_variable(part):
            path = re.sub(r"_\d+(?=/|$)", "", name_of(part))
            yield Label(numbered(f"'{path}'"), numbered("Variable")), part
        else:
            kind, name = type(part).__name__, getattr(part, "name", None)
            # TensorFlow wraps the containers that it tracks.
            place = numbered("group" if isinstance(part, (list, tuple, Mapping)) else kind)
            is_given = isinstance(name, str) and _letters(re.sub(r"_\d+$", "", name)) != _letters(kind)
            yield Label(str(name) if is_given else place, place), part


def _letters(name: str) -> str:
    return name.replace("_", "").lower()


def _is_variable(part: object) -> bool:
    # In early releases of Keras 3, a layer's weights are no instances of `keras.Variable`.
    return isinstance(part, tf.Variable) or (type(part).__name__.endswith("Variable") and as_variable(part) is not part)


def unique(labels: Mapping[str, Label]) -> dict[str, Label]:
    """Variables of one name are told apart by their places."""
    names, places = (collections.Counter(way) for way in ([label[way] for label in labels.values()] for way in (0, 1)))
    found = {}
    for key, (name, place) in labels.items():
        place = place if places[place] == 1 else f"{place}#{key}"
        found[key] = Label(name if names[name] == 1 else place, place)
    return found
