"""Options in pairs: GAN models, losses and train ops."""

import pytest
import tensorflow.compat.v1 as tf

from trainspec.oracle import gan_losses as formulas
from trainspec.oracle import gans as oracle
from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, requirement
from trainspec.suite.api.gan_support import FLOAT32, Gan, constant_batch, summary_tags
from trainspec.suite.api.helpers import sgd, variable
from trainspec.suite.api.single_losses import LOSSES, ONE, TAGS, call_on_tensors, expected_losses, tensor
from trainspec.suite.pairs import covering_rows, in_pairs
from trainspec_fixtures import gans

PENALTY = {
    "gradient_penalty_weight": 0.5,
    "gradient_penalty_epsilon": 0.3,
    "gradient_penalty_target": 0.7,
    "gradient_penalty_one_sided": True,
}
NEEDS_PENALTY = dict.fromkeys(list(PENALTY)[1:], "gradient_penalty_weight")


@requirement("PAIR-022", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize("kind", gans.KINDS)
def test_models(api, kind):
    """Each option of a model function has its effect, with and without each other one."""
    scopes = {f"{name}_scope": name[:9] for name in ("generator", "discriminator", "model_x2y", "model_y2x")}
    for given in covering_rows([*scopes, "check_shapes"], {}, {}):
        with tf.Graph().as_default():
            options = given.pick(getattr(api, f"{kind}_model"), check_shapes=False, **scopes)
            data = constant_batch(gans.batch())
            data = data._replace(real=data.real[:1]) if "check_shapes" in options else data
            Gan(api, kind, data, **options)
            found = {weight.op.name.rpartition("/")[0] for weight in tf.trainable_variables()}
        roles = [options.get(f"{role}_scope", role.title()) for role in ("generator", "discriminator")]
        ways = [options.get(f"model_{way}_scope", f"Model{way.upper()}") + "/" for way in ("x2y", "y2x")]
        assert found == {way + role for way in (ways if kind == "cyclegan" else [""]) for role in roles}


@requirement("PAIR-023", CORE, sources.TF_GAN)
@pytest.mark.parametrize("name", TAGS)
def test_single_losses(api, evaluate, name):
    """Each option of a loss on tensors has its effect, with and without each other one."""
    inputs, numeric = LOSSES[name]
    values = {**numeric, "scope": "own", "loss_collection": "kept", "add_summaries": True}
    for given in covering_rows(list(values), {}, {}):
        with tf.Graph().as_default() as graph:
            options = given.pick(getattr(api.losses.wargs, name), **values)
            loss = evaluate(call_on_tensors(api, name, **options))
            assert bool(summary_tags()) == ("add_summaries" in given)
        assert_close(loss, getattr(formulas, name)(*inputs, **{key: numeric[key] for key in given & {*numeric}}), name)
        assert any(op.name.startswith("own/") for op in graph.get_operations()) == ("scope" in given)
        assert len(graph.get_collection("kept")) == ("loss_collection" in options)


def shifted(loss_fn, shift):
    return lambda model, **options: loss_fn(model, **options) + shift


def assert_totals(gan, evaluate, options, expected):
    """The given adversarial losses are the usual ones, raised by 1 and by 2."""
    shifts = {"Generator": "generator_loss_fn" in options, "Discriminator": 2 * ("discriminator_loss_fn" in options)}
    found = evaluate(gan.by_scope(gan.loss(**options)))
    expected = {scope: value + shifts[scope.rpartition("/")[2]] for scope, value in expected.items()}
    assert_close(found, expected, "the loss", FLOAT32)
    assert bool(summary_tags()) == ("add_summaries" not in options)


def numbers_among(options):
    return {name: value for name, value in options.items() if not callable(value) and name != "add_summaries"}


AUXILIARY = {
    "mutual_information_penalty_weight": 0.7,
    "aux_cond_generator_weight": 0.6,
    "aux_cond_discriminator_weight": 0.8,
}
ADVERSARIAL = "generator_loss_fn discriminator_loss_fn add_summaries"


@requirement("PAIR-024", CORE, sources.TF_GAN, quick=None)
@in_pairs(
    f"{ADVERSARIAL} tensor_pool_fn reduction {' '.join([*PENALTY, *AUXILIARY])}",
    NEEDS_PENALTY,
    apart={"mutual_information_penalty_weight": "aux_cond_generator_weight aux_cond_discriminator_weight"},
)
def test_gan_loss(api, evaluate, given):
    """Each option of `gan_loss` has its effect, with and without each other one."""
    kind = "infogan" if "mutual_information_penalty_weight" in given else "acgan" if given & {*AUXILIARY} else "gan"
    gan, old = Gan(api, kind), constant_batch(ONE)
    inputs = [ONE.noise, ONE.code] if kind == "infogan" else [ONE.noise]
    generated = tensor(oracle.generate(gans.initial_weights(kind), "", *inputs))
    pooled = ([old.noise, old.code], generated, [old.code]) if kind == "infogan" else (old.noise, generated)
    options = given.pick(
        api.gan_loss,
        generator_loss_fn=shifted(api.losses.wasserstein_generator_loss, 1),
        discriminator_loss_fn=shifted(api.losses.wasserstein_discriminator_loss, 2),
        add_summaries=False,
        tensor_pool_fn=lambda values: pooled,
        reduction=formulas.SUM,
        **PENALTY,
        **AUXILIARY,
    )
    pool = {"pooled": ONE} if "tensor_pool_fn" in given else {}
    assert_totals(gan, evaluate, options, expected_losses(kind, **pool, **numbers_among(options)))
    if "gradient_penalty_target" in given:  # One side hides any target above the slopes.
        options["gradient_penalty_target"] = 0.05
        assert_totals(gan, evaluate, options, expected_losses(kind, **pool, **numbers_among(options)))
    for name in ("aux_cond_generator_weight", "aux_cond_discriminator_weight"):
        with pytest.raises(ValueError):  # No model is both an InfoGAN and an ACGAN.
            api.gan_loss(gan.model, mutual_information_penalty_weight=0.7, **{name: 0.6})


@requirement("PAIR-025", CORE, sources.TF_GAN, quick=None)
@in_pairs(f"{ADVERSARIAL} cycle_consistency_loss_fn cycle_consistency_loss_weight gradient_penalty_weight")
def test_cyclegan_loss(api, evaluate, given):
    """Each option of `cyclegan_loss` has its effect, with and without each other one."""
    options = given.pick(
        api.cyclegan_loss,
        generator_loss_fn=shifted(api.losses.least_squares_generator_loss, 1),
        discriminator_loss_fn=shifted(api.losses.least_squares_discriminator_loss, 2),
        add_summaries=False,
        cycle_consistency_loss_fn=lambda model, **more: 3 * api.losses.cycle_consistency_loss(model, **more),
        cycle_consistency_loss_weight=2.0,
        gradient_penalty_weight=0.5,
    )
    weight = options.get("cycle_consistency_loss_weight", 10) * (3 if "cycle_consistency_loss_fn" in given else 1)
    expected = expected_losses("cyclegan", **{**numbers_among(options), "cycle_consistency_loss_weight": weight})
    assert_totals(Gan(api, "cyclegan"), evaluate, options, expected)


@requirement("PAIR-026", CORE, sources.TF_GAN, quick=None)
@in_pairs(
    f"{ADVERSARIAL} {' '.join(PENALTY)} reconstruction_loss_fn reconstruction_loss_weight classification_loss_fn "
    "classification_loss_weight classification_one_hot",
    needs={"classification_one_hot": "classification_loss_fn"},
)
def test_stargan_loss(api, evaluate, given):
    """Each option of `stargan_loss` has its effect, with and without each other one."""
    losses, wargs = api.losses, api.losses.wargs

    def by_domain(onehot_labels, logits):
        """Its mean is 5 times the usual loss, and so its sum over the domains is more."""
        return tf.fill(tf.shape(logits), 5 * tf.losses.softmax_cross_entropy(onehot_labels, logits))

    options = given.pick(
        api.stargan_loss,
        generator_loss_fn=shifted(losses.stargan_generator_loss_wrapper(wargs.wasserstein_generator_loss), 1),
        discriminator_loss_fn=shifted(
            losses.stargan_discriminator_loss_wrapper(wargs.wasserstein_discriminator_loss), 2
        ),
        add_summaries=False,
        reconstruction_loss_fn=lambda data, again: 3 * tf.losses.absolute_difference(data, again),
        reconstruction_loss_weight=2.0,
        classification_loss_fn=by_domain,
        classification_loss_weight=0.3,
        classification_one_hot=False,
        # A StarGAN has one slope for all examples. One side hides the penalty if that is below the target.
        **{**PENALTY, "gradient_penalty_target": 0.25},
    )
    factors = {
        "reconstruction": 3 if "reconstruction_loss_fn" in given else 1,
        "classification": 5 * gans.CLASSES
        if "classification_one_hot" in given
        else 5
        if "classification_loss_fn" in given
        else 1,
    }
    weights = {
        f"{name}_loss_weight": options.get(f"{name}_loss_weight", usual) * factors[name]
        for name, usual in [("reconstruction", 10), ("classification", 1)]
    }
    for target in [{}, {"gradient_penalty_target": 5.0}] if "gradient_penalty_target" in given else [{}]:
        penalty = {name: value for name, value in {**options, **target}.items() if name in PENALTY}
        with tf.Graph().as_default():
            expected = expected_losses("stargan", **weights, **penalty)
            assert_totals(Gan(api, "stargan"), evaluate, {**options, **target}, expected)


@requirement("PAIR-027", CORE, sources.TF_GAN)
@in_pairs(
    "weight_factor gradient_ratio_epsilon variables scalar_summaries gradient_summaries scope",
    apart={"weight_factor": "gradient_ratio_epsilon"},
    also=["weight_factor gradient_ratio_epsilon"],
)
@pytest.mark.parametrize("on", ["tensors", "model"])
def test_combined_loss(api, evaluate, on, given):
    """Each option of `combine_adversarial_loss` has its effect, with and without each other one."""
    a, b = variable("a", 1.0), variable("b", 1.0)
    main, adversarial = 3 * a + 4 * b, tf.square(a)
    combine = (api.losses.wargs if on == "tensors" else api.losses).combine_adversarial_loss
    values = {"weight_factor": 0.25, "gradient_ratio_epsilon": 0.5, "variables": [a], "scope": "own"}
    options = given.pick(combine, scalar_summaries=False, gradient_summaries=False, **values)
    options.update({} if "weight_factor" in given else {"gradient_ratio": 2.0})
    model = api.GANModel(*[None] * 11)._replace(generator_variables=[a, b])
    losses = (main, adversarial) if on == "tensors" else (api.GANLoss(adversarial, None), model, main)
    with pytest.raises(ValueError):
        combine(*losses, **{**options, "weight_factor": 0.25, "gradient_ratio": 2.0})
    combined = combine(*losses, **options)
    combined = combined if on == "tensors" else combined.generator_loss
    by_ratio = (3 if "variables" in options else 5) / (2 + options.get("gradient_ratio_epsilon", 1e-6)) / 2
    assert_close(evaluate(combined), 7 + options.get("weight_factor", by_ratio), "the loss")
    endings = [
        ending for kind, ending in [("scalar", ""), ("gradient", "_gradients")] if f"{kind}_summaries" not in given
    ]
    scope = options.get("scope", "adversarial_loss")
    tags = {f"{scope}/{name}_loss{ending}" for name in ("main", "adversarial") for ending in endings}
    assert summary_tags() - {f"{scope}/adversarial_coefficient"} == tags


@requirement("PAIR-028", CORE, sources.TF_GAN, quick=None)
@in_pairs("check_for_unused_update_ops is_chief summarize_gradients")
def test_gan_train_ops(api, given):
    """Each option of `gan_train_ops` has its effect, with and without each other one."""
    chiefs = []

    class Synchronous(tf.train.SyncReplicasOptimizer):
        def make_session_run_hook(self, is_chief, num_tokens=-1):
            chiefs.append(is_chief)
            return super().make_session_run_hook(is_chief, num_tokens)

    gan = Gan(api)
    options = given.pick(api.gan_train_ops, check_for_unused_update_ops=False, is_chief=False, summarize_gradients=True)
    if "check_for_unused_update_ops" in given:
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.no_op(name="stray"))
    gan.train_ops([Synchronous(sgd(), 1), sgd()], gan.loss(add_summaries=False), **options)
    assert chiefs == ["is_chief" not in given] and bool(summary_tags()) == ("summarize_gradients" in given)


@requirement("PAIR-042", CORE, sources.TF_GAN)
@in_pairs("scope add_summaries")
def test_cycle_consistency_loss(api, given):
    """`cycle_consistency_loss` takes a scope and adds summaries, in one call too."""
    model, function = Gan(api, "cyclegan").model, api.losses.cycle_consistency_loss
    loss = function(model, **given.pick(function, scope="own", add_summaries=True))
    assert (loss.name.startswith("own/"), bool(summary_tags())) == ("scope" in given, "add_summaries" in given)
