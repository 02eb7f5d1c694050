"""`HParams`, and the syntax of its overrides on a command line."""

from __future__ import annotations

import difflib
import json
import numbers
import re
from typing import Any, Iterator, Mapping

import tensorflow.compat.v1 as tf

_NAME, _EQUALS, _COMMA = re.compile(r"[a-zA-Z][\w.]*"), re.compile(r"\s*=\s*"), re.compile(r",\s*|\Z")
_LIST, _SCALAR, _ITEM = re.compile(r"\[[^\]]*\]"), re.compile(r"[^,\[]*"), re.compile(r"[^ ,]+")
_BOOLS = {"true": True, "True": True, "false": False, "False": False}
_SHOWN = 30


class HParams:
    """Hyperparameters as attributes. Each keeps the type of its first value, and a list that of its first item.

    `hparam_def` was a protocol buffer that went with tf.contrib, and is refused.
    """

    _HAS_DYNAMIC_ATTRIBUTES = True

    def __init__(self, hparam_def: Any = None, model_structure: Any = None, **kwargs: Any) -> None:
        if hparam_def is not None:
            raise ValueError("HParams takes keywords, as in HParams(epochs=3) or HParams(**values), and no HParamDef.")
        self._hparam_types: dict[str, tuple[type, bool]] = {}  # Of the value or its items, and if it is a list.
        self._model_structure = model_structure
        for name, value in kwargs.items():
            self.add_hparam(name, value)

    def add_hparam(self, name: str, value: Any) -> None:
        if getattr(self, name, None) is not None:
            raise ValueError(f"The name {name!r} is reserved, or is in use. To change a value, call set_hparam.")
        is_list = isinstance(value, (list, tuple))
        if is_list and not value:
            raise ValueError(f"{name} cannot be empty: a list takes its type from its first item.")
        self._hparam_types[name] = type(value[0] if is_list else value), is_list
        setattr(self, name, value)

    def set_hparam(self, name: str, value: Any) -> None:
        """Raises `KeyError` for an unknown name, and `ValueError` for a value that does not fit the type."""
        setattr(self, name, self._fitted(name, value))

    def del_hparam(self, name: str) -> None:
        if self._hparam_types.pop(name, None):
            delattr(self, name)

    def override_from_dict(self, values_dict: Mapping[str, Any]) -> HParams:
        """As `set_hparam` for each. If one is refused, none is set."""
        for name, value in {name: self._fitted(name, value) for name, value in values_dict.items()}.items():
            self.set_hparam(name, value)
        return self

    def set_from_map(self, values_map: Mapping[str, Any]) -> HParams:
        return self.override_from_dict(values_map)

    def parse(self, values: str) -> HParams:
        """Set values from text such as "learning_rate=0.1,layers=[64,64],name=run 1,shuffle=true".

        A text's value runs to the next comma, without quotes. A mistake is a `ValueError` that gives its column, and
        then nothing is set.
        """
        if not isinstance(values, str):
            raise TypeError(f"parse takes text, not {values!r}.")
        return self.override_from_dict(_Overrides(values, self).read())

    def parse_json(self, values_json: str) -> HParams:
        values = json.loads(values_json)
        if not isinstance(values, dict):
            raise ValueError(f"parse_json takes an object of values by name, not a {type(values).__name__}.")
        return self.override_from_dict(values)

    def to_json(self, indent: Any = None, separators: Any = None, sort_keys: bool = False) -> str:
        return json.dumps(self.values(), indent=indent, separators=separators, sort_keys=sort_keys)

    @staticmethod
    def to_proto(*_: Any, **__: Any) -> Any:
        raise NotImplementedError("HParamDef went with tf.contrib. Use to_json and parse_json.")

    from_proto = to_proto

    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._hparam_types}

    def get(self, key: str, default: Any = None) -> Any:
        """A `default` must fit the type, even when it is not needed."""
        if key not in self:
            return default
        if default is not None:
            self._fitted(key, default)
        return getattr(self, key)

    def set_model_structure(self, model_structure: Any) -> None:
        self._model_structure = model_structure

    def get_model_structure(self) -> Any:
        return self._model_structure

    def __contains__(self, key: str) -> bool:
        return key in self._hparam_types

    def __str__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.values().items())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({sorted(self.values().items())})"

    def _fitted(self, name: str, value: Any) -> Any:
        if name not in self:
            raise KeyError(_unknown(name, self))
        kind, is_list = self._hparam_types[name]
        if is_list != isinstance(value, list):
            raise ValueError(f"{name} takes {'a list' if is_list else 'a single value'}, not {value!r}.")
        items = [_as_type(name, kind, item) for item in (value if is_list else [value])]
        return items if is_list else items[0]


def _unknown(name: str, hparams: HParams) -> str:
    near = difflib.get_close_matches(name, list(hparams.values()), 1)
    return f"There is no hyperparameter {name!r}.{f' Did you mean {near[0]}?' if near else ''}"


def _as_type(name: str, kind: type, value: Any) -> Any:
    """A conversion must lose nothing: an int may become a float, but no float an int, and no number a bool."""
    if type(value) is kind or kind is type(None):
        return value
    families = (bool, numbers.Integral, numbers.Number, (str, bytes))
    family = next((family for family in families if issubclass(kind, family)), object)
    if not isinstance(value, family) or isinstance(value, bool):
        raise ValueError(f"{name} is of type {kind.__name__}, which {value!r} is not.")
    converters: dict[type, Any] = {str: tf.compat.as_str, bytes: tf.compat.as_bytes}
    return converters.get(kind, kind)(value)


class _Overrides:
    """Reads NAME=VALUE or NAME=[ITEM,ITEM], with commas between."""

    def __init__(self, text: str, hparams: HParams) -> None:
        self._text, self._hparams, self._at = text, hparams, 0

    def read(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        while self._at < len(self._text):
            start = self._at
            name = self._take(_NAME, "Expected a name. A comma ends a value, so a list needs brackets.")
            if name in found or name not in self._hparams:
                raise self._mistake(f"{name} is set twice." if name in found else _unknown(name, self._hparams), start)
            is_indexed = self._text.startswith("[", self._at)
            problem = f"Set the whole of {name}, not one item." if is_indexed else f"Expected = after {name}."
            self._take(_EQUALS, problem)
            kind, is_list = self._hparams._hparam_types[name]
            items = [self._value(name, kind, *item) for item in self._items(name, is_list)]
            found[name] = items if is_list else items[0]
            self._take(_COMMA, f"Expected a comma after the value of {name}. A text cannot hold [.")
        return found

    def _items(self, name: str, is_list: bool) -> Iterator[tuple[str, int]]:
        start = self._at
        if is_list:
            self._take(_LIST, f"{name} takes a list in brackets, as in {name}=[1,2].")
            yield from ((item[0], item.start()) for item in _ITEM.finditer(self._text, start + 1, self._at - 1))
        elif self._text.startswith("[", start):
            raise self._mistake(f"{name} takes a single value, not a list.", start)
        else:
            yield self._take(_SCALAR, ""), start

    def _value(self, name: str, kind: type, text: str, at: int) -> Any:
        try:
            if kind is bool:
                return _BOOLS[text] if text in _BOOLS else bool(int(text))
            return kind(text)
        except (TypeError, ValueError):
            wanted = {bool: "true, false or a whole number", type(None): "no text, as its first value was None"}
            problem = f"{name} takes {wanted.get(kind, f'a value of type {kind.__name__}')}, not {text[:_SHOWN]!r}."
            raise self._mistake(problem, at) from None

    def _take(self, pattern: re.Pattern[str], problem: str) -> str:
        match = pattern.match(self._text, self._at)
        if not match:
            raise self._mistake(problem, self._at)
        self._at = match.end()
        return match[0]

    def _mistake(self, problem: str, at: int) -> ValueError:
        rest = repr(self._text[at : at + _SHOWN]) if at < len(self._text) else "the end"
        return ValueError(f"Cannot parse hyperparameters at column {at + 1}, {rest}. {problem}")
