"""`HParams`."""

import json
import re

import numpy as np
import pytest

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.tables import table

DEFAULTS = {"rate": 0.5, "depth": 2, "shuffle": False, "name": "base", "widths": [8], "tags": ["a"], "adam.beta": 0.9}
MISTAKES = [
    ("unknown_name", "depth=3,rat=0.1", "rat"),
    ("no_value", "depth=3,rate", "rate"),
    ("float_for_int", "rate=0.1,depth=2.0", "depth"),
    ("word_for_truth", "depth=3,shuffle=yes", "shuffle"),
    ("set_twice", "depth=3,depth=4", "depth"),
    ("list_for_one", "rate=0.1,depth=[3]", "depth"),
    ("one_for_list", "rate=0.1,widths=3", "widths"),
    ("bad_item", "rate=0.1,widths=[1,x]", "widths"),
    ("unclosed_list", "rate=0.1,widths=[1,2", "widths"),
    ("one_item", "rate=0.1,widths[0]=3", "widths"),
]


@pytest.fixture
def hparams(api):
    return api.HParams(**DEFAULTS)


def typed(values):
    """So that 1 differs from 1.0 and from True."""
    return {name: repr(value) for name, value in values.items()}


@requirement("HPARAM-001", CORE, sources.TF_CONTRIB)
def test_values_are_attributes(hparams):
    """Each value is an attribute, and is in `values()` and `get` until it is deleted."""
    hparams.add_hparam("seed", 7)
    hparams.depth = 5
    hparams.del_hparam("rate")
    assert hparams.values() == {**{k: v for k, v in DEFAULTS.items() if k != "rate"}, "seed": 7, "depth": 5}
    assert (hparams.seed, hparams.get("seed", 1), hparams.get("rate", "gone"), hparams.get("rate")) == (
        7,
        7,
        "gone",
        None,
    )
    assert "seed" in hparams and "rate" not in hparams


@requirement("HPARAM-002", CORE, sources.TF_CONTRIB)
@table(
    "text changed",
    [
        ("nothing", "", {}),
        ("numbers", "rate=1,depth=-3", {"rate": 1.0, "depth": -3}),
        ("exponent", "rate=1e-4,adam.beta=.5", {"rate": 1e-4, "adam.beta": 0.5}),
        ("spaces", "rate = 0.25,  depth= 4 ,", {"rate": 0.25, "depth": 4}),
        ("truth_as_word", "shuffle=true", {"shuffle": True}),
        ("truth_as_number", "shuffle=2", {"shuffle": True}),
        ("text", "name=a b=/c'd' ,depth=1", {"name": "a b=/c'd' ", "depth": 1}),
        ("empty_text", "name=,depth=1", {"name": "", "depth": 1}),
        ("lists", "widths=[1, 2 3,],tags=[x,y]", {"widths": [1, 2, 3], "tags": ["x", "y"]}),
        ("empty_list", "widths=[]", {"widths": []}),
    ],
)
def test_parse(hparams, text, changed):
    """`parse` sets the values that the text names, each in the type of its default, and returns the object."""
    assert hparams.parse(text) is hparams
    assert typed(hparams.values()) == typed({**DEFAULTS, **changed})


@requirement("HPARAM-003", CORE, sources.TF_CONTRIB)
@table("text name", MISTAKES)
def test_mistake_is_named(hparams, text, name):
    """A mistake in the text is a `ValueError` that names its hyperparameter."""
    with pytest.raises(ValueError, match=name):
        hparams.parse(text)


@requirement("HPARAM-004", SAFETY, sources.OURS)
@table(
    "override",
    [
        ("text", lambda h: h.parse("rate=0.1,depth=[3]")),
        ("json", lambda h: h.parse_json('{"rate": 0.1, "depth": 0.5}')),
    ],
)
def test_refused_override_sets_nothing(hparams, override):
    """An override that is refused leaves every value as it was."""
    with pytest.raises(ValueError):
        override(hparams)
    assert hparams.values() == DEFAULTS


@requirement("HPARAM-005", CORE, sources.TF_CONTRIB)
@table(
    "name value",
    [
        ("float_for_int", "depth", 2.5),
        ("truth_for_int", "depth", True),
        ("int_for_truth", "shuffle", 1),
        ("text_for_float", "rate", "0.1"),
        ("int_for_text", "name", 3),
        ("item", "widths", [1, 2.5]),
    ],
)
def test_types_are_kept(hparams, name, value):
    """A value or a default that would lose something in the hyperparameter's type is a `ValueError`."""
    for call in (hparams.set_hparam, hparams.get):
        with pytest.raises(ValueError):
            call(name, value)
    assert typed(hparams.override_from_dict({"rate": 2}).values()) == typed({**DEFAULTS, "rate": 2.0})


@requirement("HPARAM-006", CORE, sources.TF_CONTRIB)
def test_json(api, hparams):
    """`to_json` writes the values with the options of `json.dumps`, and `parse_json` reads them back."""
    options = {"indent": 1, "separators": (",", ": "), "sort_keys": True}
    changed = hparams.parse("rate=3,tags=[x,y],shuffle=1").values()
    assert hparams.to_json(**options) == json.dumps(changed, **options)
    assert hparams.to_json(separators=(";", "=")).count(";") > 5
    assert typed(api.HParams(**DEFAULTS).parse_json(hparams.to_json()).values()) == typed(changed)


@requirement("HPARAM-007", CORE, sources.TF_CONTRIB)
@table("name value", [("in_use", "rate", 1.0), ("method", "values", 1), ("empty_list", "sizes", [])])
def test_add_refuses(hparams, name, value):
    """`add_hparam` refuses a name that is taken, and a list with no item to take a type from."""
    with pytest.raises(ValueError, match=name):
        hparams.add_hparam(name, value)


@requirement("HPARAM-008", CORE, sources.TF_CONTRIB)
def test_model_structure(api):
    """`model_structure` is kept beside the values, and is not one of them. `hparam_def` excludes keywords."""
    hparams = api.HParams(model_structure="tree", depth=2)
    assert (hparams.get_model_structure(), hparams.values()) == ("tree", {"depth": 2})
    for structure in (None, "tree"):
        with pytest.raises((ValueError, AssertionError)):
            api.HParams({"depth": 2}, structure, rate=0.1)


@requirement("HPARAM-009", CORE, sources.TF_CONTRIB)
def test_subclass_sees_overrides(api):
    """Each value that `parse` or `override_from_dict` sets goes through `set_hparam`, which a subclass may replace."""

    class Doubling(api.HParams):
        def set_hparam(self, name, value):
            super().set_hparam(name, 2 * value)

    hparams = Doubling(depth=1, width=1).parse("depth=3").override_from_dict({"width": 4})
    assert hparams.values() == {"depth": 6, "width": 8}


@requirement("HPARAM-010", CORE, sources.TF_CONTRIB)
@table(
    "name value error",
    [("list_for_one", "depth", [3], ValueError), ("one_for_list", "widths", 3, ValueError), ("new", "x", 1, KeyError)],
)
def test_set_refuses(hparams, name, value, error):
    """`set_hparam` refuses a list for a value, a value for a list, and an unknown name, unlike `del_hparam`."""
    with pytest.raises(error, match=name):
        hparams.set_hparam(name, value)
    hparams.del_hparam("x")
    assert {name: hparams.get(name) for name in hparams.values()} == DEFAULTS


@requirement("HPARAM-011", CORE, sources.TF_CONTRIB)
def test_older_names(api):
    """`set_from_map` overrides, `set_model_structure` replaces, and the object's text shows each value."""
    hparams = api.HParams(width=1, depth=2).set_from_map({"width": 37})
    hparams.set_model_structure("tree")
    assert (hparams.get_model_structure(), repr(hparams)) == ("tree", "HParams([('depth', 2), ('width', 37)])")
    assert re.search(r"width\W+37", str(hparams))


@requirement("HPARAM-012", SAFETY, sources.OURS)
@table("method given shown", [("flag_not_set", "parse", None, "None"), ("json_list", "parse_json", "[1]", "list")])
def test_other_kind_of_override(hparams, method, given, shown):
    """Overrides that are no text, or no JSON object, raise an error that says what they are."""
    with pytest.raises((TypeError, ValueError, AttributeError), match=shown):
        getattr(hparams, method)(given)


@requirement("HPARAM-013", SAFETY, sources.OURS)
def test_mistake_has_its_place_and_its_remedy(hparams):
    """A mistake in the text is given with its column, the text from there on, and what was expected."""
    expected = {
        "depth=3,rat=1": "9, 'rat=1'.*'rat'.*rate",
        "zzz=1": r"1, 'zzz=1'.*'zzz'\.$",
        "depth=3, depth=4": "10, 'depth=4'.*twice",
        "depth=3, rate": "14, the end.*= after rate",
        f"name={'x' * 300},rate": "311, the end",
        "depth=3,4": "9, '4'.*a name",
        "widths[0]=3": r"7, '\[0]=3'.*the whole of widths",
        "widths=1": "8, '1'.*brackets",
        "depth=[3]": r"7, '\[3]'.*a single value",
        "widths=[1,x]": "11, 'x]'.*int, not 'x'",
        "shuffle=yes": "9, 'yes'.*true, false",
        "name=a[": r"7, '\['.*a comma",
        f"rate={'x' * 99}": "6, 'x{10,40}'.*float, not 'x{10,40}'",
    }
    for text, message in expected.items():
        with pytest.raises(ValueError, match=f"column {message}"):
            hparams.parse(text)


@requirement("HPARAM-014", CORE, sources.TF_CONTRIB)
def test_each_spelling_of_truth(api):
    """A truth value is written as a word, capitalised or not, or as a number, alone or in a list."""
    hparams = api.HParams(flags=[True], shuffle=True).parse("flags=[true,True,false,False,1,0],shuffle=false")
    assert typed(hparams.values()) == typed({"flags": [True, True, False, False, True, False], "shuffle": False})


@requirement("HPARAM-015", CORE, sources.TF_CONTRIB)
def test_other_first_values(api):
    """A first value of None takes any other. A tuple is a list, and a list's type is that of its first item."""
    hparams = api.HParams(anything=None, pair=(1, 2), mixed=[0.5, 1])
    hparams.override_from_dict({"anything": "text", "pair": [3], "mixed": [1, 2]})
    assert typed(hparams.values()) == typed({"anything": "text", "pair": [3], "mixed": [1.0, 2.0]})
    with pytest.raises((ValueError, TypeError)):
        hparams.parse("anything=3")


@requirement("HPARAM-016", SAFETY, sources.OURS)
def test_values_take_the_first_ones_type(api):
    """Text and bytes are converted into each other, and NumPy's numbers into Python's. No truth value is a number."""
    hparams = api.HParams(name="a", raw=b"a", depth=1, rate=0.5)
    hparams.override_from_dict({"name": b"b", "raw": "b", "depth": np.int64(2), "rate": np.float32(0.25)})
    assert typed(hparams.values()) == typed({"name": "b", "raw": b"b", "depth": 2, "rate": 0.25})
    with pytest.raises(ValueError, match="rate"):
        hparams.set_hparam("rate", True)
