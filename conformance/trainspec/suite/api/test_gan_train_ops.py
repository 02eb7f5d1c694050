"""gan_train_ops: what each train op touches."""

import pytest
import tensorflow.compat.v1 as tf

from trainspec.oracle import gans as oracle
from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.gan_support import FLOAT32, FULL_LOSS, Gan, assert_trained, changed, summary_tags
from trainspec.suite.api.helpers import initialized_session, state_of, variable
from trainspec_fixtures import gans
from trainspec_fixtures.gans import KINDS


@requirement("GANOPS-001", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize("kind", KINDS)
def test_each_op_trains_its_own_network(api, kind):
    """Each train op returns its loss and steps its own network only; global_step_inc_op alone advances the step."""
    ops = Gan(api, kind).race_free_train_ops()
    assert isinstance(ops, api.GANTrainOps) and len(ops.train_hooks) == 0
    weights = gans.initial_weights(kind)
    with initialized_session() as session:
        for role, op in zip(oracle.ROLES, (ops.generator_train_op, ops.discriminator_train_op)):
            before, returned, after = state_of(session), session.run(op), state_of(session)
            scopes = [prefix + role for prefix in gans.prefixes(kind)]
            assert {name.rpartition("/")[0] or name for name in changed(before, after)} == set(scopes)
            losses = oracle.losses(kind, weights, gans.batch(), **FULL_LOSS[kind])
            assert_close(tf.nest.flatten(returned), [losses[scope] for scope in scopes], "the loss", FLOAT32)
            weights = oracle.trained(kind, [(role,)], [gans.batch()], weights, **FULL_LOSS[kind])
        assert_trained(after, kind, oracle.sequential(1, 1))
        assert session.run(ops.global_step_inc_op) == 1
        assert changed(after, state_of(session)) == {"global_step"}


def updates_by_op(ops):
    """For each of the two train ops, how far it moves every update counter that it moves."""
    moved = []
    with initialized_session() as session:
        for op in (ops.generator_train_op, ops.discriminator_train_op):
            before, _, after = state_of(session), session.run(op), state_of(session)
            counters = [name for name in changed(before, after) if name.endswith("updates")]
            moved.append({name: int(after[name] - before[name]) for name in counters})
    return moved


def assert_own_update_ops_run(gan, **options):
    __tracebackhide__ = True
    try:
        ops = gan.train_ops(loss=gan.loss(gradient_penalty_weight=None), **options)
    except ValueError as error:
        pytest.fail(f"Every update op has an owner, but: {error}")
    scopes = [[getattr(half, f"{role}_scope").name for half in gan.halves] for role in ("generator", "discriminator")]
    assert updates_by_op(ops) == [{f"{scope}/updates": gan.calls[scope] for scope in own} for own in scopes]


@requirement("GANOPS-002", CORE, sources.TF_GAN)
@pytest.mark.parametrize("kind", ["gan", "infogan", "acgan", "stargan"])
def test_own_update_ops(api, kind):
    """Each train op runs its own scope's update ops, once each, and none of the other's."""
    assert_own_update_ops_run(Gan(api, kind, counted=True, resource=kind != "gan"))


@requirement("GANOPS-003", SAFETY, sources.OURS, quick="tower")
@pytest.mark.parametrize("case", ["Gen_critic", "Generator_1", "nested", "tower", "cyclegan", "update_ops_none"])
def test_update_ops_find_their_owner(api, case):
    """Update ops find their network with look-alike scopes, under a tower, in a CycleGAN and with update_ops=None."""
    scopes = {"Gen_critic": ("Gen", case), "Generator_1": ("Generator", case), "nested": ("Net", "Net/critic")}
    options = dict(zip(("generator_scope", "discriminator_scope"), scopes.get(case, ())))
    with tf.name_scope("tower_0" if case == "tower" else ""):
        gan = Gan(api, "cyclegan" if case == "cyclegan" else "gan", counted=True, **options)
    assert_own_update_ops_run(gan, **({"update_ops": None} if case == "update_ops_none" else {}))


def add_update(name):
    update = variable(name, 0, trainable=False).assign_add(1, read_value=False)
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
    return update


@requirement("GANOPS-004", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize("source", ["collection", "argument"])
def test_unused_update_ops(api, source):
    """An update op in neither scope is a ValueError, or is left out with check_for_unused_update_ops=False."""
    gan, stray = Gan(api), add_update("stray_updates")
    options = {}
    if source == "argument":
        tf.get_default_graph().clear_collection(tf.GraphKeys.UPDATE_OPS)
        options["update_ops"] = [stray]
    with pytest.raises(ValueError, match="There are unused update ops:"):
        gan.train_ops(**options)
    assert updates_by_op(gan.train_ops(check_for_unused_update_ops=False, **options)) == [{}, {}]


@requirement("GANOPS-005", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize("chosen", ["collection", "list", "empty"])
def test_update_ops_added_later(api, chosen):
    """Update ops added to a scope after the model was built count too, and update_ops= narrows them down."""
    gan = Gan(api)
    with tf.variable_scope("Generator"):
        first, _ = add_update("updates"), add_update("more_updates")
    with tf.variable_scope("Discriminator"):
        add_update("updates")
    options, expected = {
        "collection": ({}, [{"Generator/updates": 1, "Generator/more_updates": 1}, {"Discriminator/updates": 1}]),
        "list": ({"update_ops": [first]}, [{"Generator/updates": 1}, {}]),
        "empty": ({"update_ops": []}, [{}, {}]),
    }[chosen]
    assert updates_by_op(gan.train_ops(**options)) == expected


@requirement("GANOPS-006", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize("kind", ["gan", "cyclegan"])
def test_keywords_reach_both_train_ops(api, kind):
    """Other keywords go on to create_train_op, for every network."""
    seen = []

    def freeze(pairs):
        seen.extend(weight.op.name for _, weight in pairs)
        return [(gradient * 0, weight) for gradient, weight in pairs]

    ops = Gan(api, kind).train_ops(transform_grads_fn=freeze, summarize_gradients=True)
    assert sorted(seen) == sorted(gans.initial_weights(kind))
    assert all(any(name in tag for tag in summary_tags()) for name in seen)
    with initialized_session() as session:
        before = state_of(session)
        session.run([ops.generator_train_op, ops.discriminator_train_op])
        assert not changed(before, state_of(session))


@requirement("GANOPS-007", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize("kind", ["gan", "cyclegan"])
def test_checkpoint_names(api, kind):
    """The optimizers' variables keep TF-GAN's names, so that its checkpoints can be resumed."""
    Gan(api, kind).train_ops([tf.train.AdamOptimizer(), tf.train.AdamOptimizer()])
    expected = {name + slot for name in gans.initial_weights(kind) for slot in ("", "/Adam", "/Adam_1")}
    outer = "cyclegan_x2y_train/" if kind == "cyclegan" else ""
    expected |= {f"{outer}{role.lower()}_train/beta{number}_power" for role in oracle.ROLES for number in (1, 2)}
    names = {item.op.name for item in tf.global_variables() if item is not tf.train.get_global_step()}
    assert names == expected


@requirement("GANOPS-008", CORE, sources.TF_GAN)
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_own_global_step(api, dtype):
    """A user's own global step is the one that is counted, and neither train op advances it."""
    step = variable("my_step", 7, trainable=False, dtype=dtype)
    tf.add_to_collection(tf.GraphKeys.GLOBAL_STEP, step)
    ops = Gan(api).train_ops()
    with initialized_session() as session:
        session.run(ops.generator_train_op)
        session.run(ops.discriminator_train_op)
        assert session.run(step) == 7
        session.run(ops.global_step_inc_op)
        assert session.run(step) == 8


@requirement("GANOPS-009", SAFETY, sources.OURS, quick=None)
def test_update_ops_from_outside_find_their_network(api):
    """An update op that was made later goes by its variable's scope, or by the deepest scope in its own name."""
    gan = Gan(api, generator_scope="Net", discriminator_scope="Net/critic")
    owned = {name: variable(f"{name}/updates", 0, trainable=False) for name in ("Net", "Net/critic")}
    stray = variable("stray_updates", 0, trainable=False)
    with tf.name_scope("later"):
        updates = [tf.raw_ops.AssignAddVariableOp(resource=one.handle, value=1.0) for one in owned.values()]
    with tf.name_scope("Net_7/critic/"):
        updates.append(stray.assign_add(1, read_value=False))
    expected = [{"Net/updates": 1}, {"Net/critic/updates": 1, "stray_updates": 1}]
    assert updates_by_op(gan.train_ops(update_ops=updates)) == expected
