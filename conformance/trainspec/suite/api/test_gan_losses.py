"""The single losses, and the functions that add them up for each network."""

import collections
import inspect
import types

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.oracle import gan_losses as formulas
from trainspec.oracle import gans as oracle
from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.outcomes import Unsupported
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.gan_support import FLOAT32, FULL_LOSS, Gan, constant_batch, summary_tags
from trainspec.suite.api.helpers import summary_values, variable
from trainspec.suite.api.single_losses import (
    LOSSES,
    ONE,
    REAL,
    TAGS,
    TWO,
    call_on_tensors,
    expected_losses,
    tags_of,
    tensor,
)
from trainspec.suite.api.tables import table
from trainspec_fixtures import gans
from trainspec_fixtures.gans import KINDS


@requirement("GANLOSS-001", CORE, sources.TF_GAN)
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_follows_its_formula(api, evaluate, name):
    """Each loss on tensors follows its formula: by default, with each option, and with all options together."""
    inputs, options = LOSSES[name]
    variants = {"default": {}, "all options": options, **{key: {key: value} for key, value in options.items()}}
    actual = evaluate({label: call_on_tensors(api, name, **chosen) for label, chosen in variants.items()})
    expected = {label: getattr(formulas, name)(*inputs, **chosen) for label, chosen in variants.items()}
    assert_close(actual, expected, name)


@requirement("GANLOSS-002", CORE, sources.TF_GAN)
@pytest.mark.parametrize("name", TAGS)
def test_summaries_keep_their_tags(api, evaluate, name):
    """With add_summaries, and only then, a loss reports itself and its parts under TF-GAN's tags."""
    with tf.name_scope("quiet"):
        call_on_tensors(api, name)
    assert not summary_tags()
    loss = call_on_tensors(api, name, add_summaries=True)
    tags = tags_of(name)
    assert summary_tags() == set(tags)
    loss, summary = evaluate([loss, tf.summary.merge_all()])
    total, *parts = (summary_values(summary)[tag] for tag in tags)
    assert_close(total, loss, "the summary")
    if name == "cycle_consistency_loss":
        assert_close(parts, [np.abs(ONE.noise - TWO.noise).mean(), np.abs(ONE.real - TWO.real).mean()], "the parts")
    elif parts:
        real = getattr(formulas, name)(*LOSSES[name][0], generated_weights=0, reduction=formulas.SUM) / len(REAL)
        sign = -1 if name == "wasserstein_discriminator_loss" else 1
        assert_close(parts, [sign * real, loss - real], "the parts")


@requirement("GANLOSS-003", CORE, sources.TF_GAN)
@pytest.mark.parametrize("name", LOSSES)
def test_scope_and_collection(api, name):
    """A loss builds its ops under `scope`, and adds one entry to loss_collection, by default LOSSES."""
    before = len(tf.get_default_graph().get_operations())
    call_on_tensors(api, name, scope="mine")
    assert any(op.name.startswith("mine/") for op in tf.get_default_graph().get_operations()[before:])
    if "reduction" in LOSSES[name][1]:
        call_on_tensors(api, name, loss_collection="kept")
        call_on_tensors(api, name, loss_collection=None)
        assert len(tf.get_collection(tf.GraphKeys.LOSSES)) == len(tf.get_collection("kept")) == 1


@requirement("GANLOSS-004", CORE, sources.TF_GAN)
def test_penalty_looks_between_real_and_generated(api, evaluate):
    """The gradient penalty takes each example's slope at its own random point between real and generated data."""
    points = []

    def discriminator(data, _):
        points.append(data)
        return tf.reduce_sum(tf.square(data), [1, 2]) / 2

    penalty = api.losses.wargs.wasserstein_gradient_penalty(
        tf.fill([400, 2, 2], 1.0), tf.fill([400, 2, 2], 3.0), None, discriminator, "Discriminator"
    )
    penalty, between = evaluate([penalty, points[0]])
    assert_close(penalty, formulas.wasserstein_gradient_penalty(np.sqrt(np.sum(between**2, (1, 2)))), "the penalty")
    assert (between == between[:, :1, :1]).all(), "One example's entries must share their point on the line."
    assert 1 <= between.min() < 1.2 and 2.8 < between.max() <= 3


FAMILIES = ["wasserstein_hinge", "minimax", "modified", "least_squares"]
PENALTY = {
    "gradient_penalty_weight": 0.5,
    "gradient_penalty_epsilon": 0.3,
    "gradient_penalty_target": 0.7,
}
ONE_SIDED = {"gradient_penalty_weight": 3.0, "gradient_penalty_target": 5.0, "gradient_penalty_one_sided": True}
SUMMED = {"reduction": formulas.SUM, "gradient_penalty_weight": 0.5}
TOTALS = {
    **{f"{kind}-default": {} for kind in KINDS},
    **{f"gan-{family}": {"family": family} for family in FAMILIES},
    **{f"{kind}-penalty": {**FULL_LOSS[kind], **PENALTY} for kind in KINDS},
    **{f"{kind}-summed": {**FULL_LOSS[kind], **SUMMED} for kind in KINDS[:4]},
    "gan-plain_penalty": {"gradient_penalty_weight": 2.0},
    "gan-one_sided": ONE_SIDED,
    "gan-zero_weights": {"mutual_information_penalty_weight": 0.0, "aux_cond_generator_weight": 0.0},
    "acgan-generator_only": {"aux_cond_generator_weight": 0.6},
    "acgan-discriminator_only": {"aux_cond_discriminator_weight": 0.8},
    "cyclegan-minimax": {"family": "minimax"},
    "stargan-least_squares": {"family": "least_squares", "classification_loss_weight": 0.3},
    "stargan-one_sided": ONE_SIDED,
    "stargan-no_penalty": {"gradient_penalty_weight": None},
}


@requirement("GANLOSS-005", CORE, sources.TF_GAN)
@pytest.mark.parametrize("case", TOTALS)
def test_totals_follow_the_oracle(api, evaluate, case):
    """gan_loss, cyclegan_loss and stargan_loss add each weighted term to the network that it belongs to."""
    gan = Gan(api, case.partition("-")[0])
    loss = gan.loss(**TOTALS[case])
    assert isinstance(loss, api.CycleGANLoss if gan.kind == "cyclegan" else api.GANLoss)
    assert_close(evaluate(gan.by_scope(loss)), expected_losses(gan.kind, **TOTALS[case]), "the loss", FLOAT32)


def assert_regularized(api, evaluate, kind):
    variable("bystander", 1.0)
    tf.add_to_collection(tf.GraphKeys.REGULARIZATION_LOSSES, tf.constant(100.0))
    gan = Gan(api, kind, regularized=True)
    assert_close(evaluate(gan.by_scope(gan.loss())), expected_losses(kind, regularized=True), "the loss", FLOAT32)


@requirement("GANLOSS-006", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize("kind", KINDS[:4])
def test_own_regularizers(api, evaluate, kind):
    """Each loss includes its own scope's regularizers, once, and no others."""
    assert_regularized(api, evaluate, kind)


@requirement("GANLOSS-007", SAFETY, sources.OURS, quick=None)
def test_stargan_regularizers(api, evaluate):
    """A StarGAN's losses include their scopes' regularizers too."""
    assert_regularized(api, evaluate, "stargan")


@requirement("GANLOSS-008", SAFETY, sources.OURS)
@table(
    "outer scopes",
    [
        ("Gen_critic", "", ("Gen", "Gen_critic")),
        ("Generator_1", "", ("Generator", "Generator_1")),
        ("tower", "tower_0", ("Generator", "Discriminator")),
    ],
)
def test_regularizers_match_whole_components(api, evaluate, outer, scopes):
    """A regularizer goes to its own network even where one scope's name begins with the other's, or under a tower."""
    with tf.name_scope(outer):
        gan = Gan(api, generator_scope=scopes[0], discriminator_scope=scopes[1])
        for scope, strength in zip((gan.model.generator_scope, gan.model.discriminator_scope), (1.0, 10.0)):
            with tf.name_scope(scope.original_name_scope):
                tf.add_to_collection(tf.GraphKeys.REGULARIZATION_LOSSES, tf.constant(strength))
        loss = api.gan_loss(gan.model, *[lambda model, **_: tf.constant(0.0)] * 2)
    assert_close(evaluate(list(loss)), [1.0, 10.0], "the regularisers")


@requirement("GANLOSS-009", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize("kind", KINDS[:3])
def test_pool_feeds_the_discriminator_alone(api, evaluate, kind):
    """With tensor_pool_fn, every term of the discriminator's loss sees pooled data, and the generator's sees fresh."""
    gan, options = Gan(api, kind), {**FULL_LOSS[kind], "gradient_penalty_weight": 0.5}
    old = constant_batch(ONE)
    inputs = [ONE.noise, ONE.code] if kind == "infogan" else [ONE.noise]
    generated = tensor(oracle.generate(gans.initial_weights(kind), "", *inputs))
    pooled = ([old.noise, old.code], generated, [old.code]) if kind == "infogan" else (old.noise, generated)
    offered = []
    loss = gan.loss(tensor_pool_fn=lambda values: offered.append(values) or pooled, **options)
    assert len(offered) == 1 and len(offered[0]) == len(pooled) and offered[0][1] is gan.model.generated_data
    assert_close(evaluate(gan.by_scope(loss)), expected_losses(kind, pooled=ONE, **options), "the loss", FLOAT32)


WEIGHTS = {
    "gradient_penalty_weight": "gan",
    "mutual_information_penalty_weight": "infogan",
    "aux_cond_generator_weight": "acgan",
    "aux_cond_discriminator_weight": "acgan",
    "cycle_consistency_loss_weight": "cyclegan",
}


@requirement("GANLOSS-010", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_are_checked(api, evaluate, name):
    """A term's weight may be a tensor, and a negative one is refused: a number at once, a tensor when it is run."""
    gan, weight = Gan(api, WEIGHTS[name]), tf.placeholder(tf.float32, [])
    loss = gan.by_scope(gan.loss(**{name: weight}))
    assert_close(evaluate(loss, {weight: 0.4}), expected_losses(gan.kind, **{name: 0.4}), "the loss", FLOAT32)
    with pytest.raises(tf.errors.InvalidArgumentError):
        evaluate(loss, {weight: -0.4})
    with pytest.raises(ValueError):
        gan.loss(**{name: -0.4})


MISUSES = {
    "information_without_infogan": lambda api, model: api.gan_loss(model, mutual_information_penalty_weight=1.0),
    "generator_classes_without_acgan": lambda api, model: api.gan_loss(model, aux_cond_generator_weight=1.0),
    "discriminator_classes_without_acgan": lambda api, model: api.gan_loss(model, aux_cond_discriminator_weight=1.0),
    "cyclegan_loss": lambda api, model: api.cyclegan_loss(model),
    "cycle_consistency_loss": lambda api, model: api.losses.cycle_consistency_loss(model),
    "missing_field": lambda api, model: api.losses.acgan_generator_loss(model),
    "field_given_twice": lambda api, model: api.losses.modified_generator_loss(model, discriminator_gen_outputs=1.0),
    "no_log_prob": lambda api, model: api.losses.wargs.mutual_information_penalty([model.real_data], [object()]),
    "too_few_distributions": lambda api, model: api.losses.wargs.mutual_information_penalty([model.real_data], []),
    "unknown_rank": lambda api, model: api.losses.wasserstein_gradient_penalty(
        model._replace(real_data=tf.placeholder(tf.float32))
    ),
}


@requirement("GANLOSS-011", CORE, sources.TF_GAN)
@pytest.mark.parametrize("misuse", MISUSES)
def test_loss_needs_its_model(api, misuse):
    """A loss that the model cannot supply the inputs of is a ValueError."""
    model = Gan(api).model
    with pytest.raises(ValueError):
        MISUSES[misuse](api, model)


WASSERSTEIN = ["wasserstein_generator_loss", "wasserstein_discriminator_loss", "wasserstein_gradient_penalty"]
LEAST_SQUARES = ["least_squares_generator_loss", "least_squares_discriminator_loss", "wasserstein_gradient_penalty"]


@requirement("GANLOSS-012", CORE, sources.TF_GAN, quick=None)
@pytest.mark.parametrize("kind", KINDS)
def test_totals_summarize_every_term(api, kind):
    """The whole losses summarise each of their terms by default, and none with add_summaries=False."""
    gan, options = Gan(api, kind), {**FULL_LOSS[kind], "family": None, "gradient_penalty_weight": 1.0}
    with tf.name_scope("quiet"):
        gan.loss(add_summaries=False, **options)
    assert not summary_tags()
    gan.loss(**options)
    extra = {"infogan": ["mutual_information_penalty"], "acgan": ["acgan_generator_loss", "acgan_discriminator_loss"]}
    expected = [tag for name in WASSERSTEIN + extra.get(kind, []) for tag in tags_of(name)]
    if kind == "cyclegan":
        expected = tags_of("cycle_consistency_loss")
        expected += [tag for way in ("x2y", "y2x") for n in LEAST_SQUARES for tag in tags_of(n, f"cyclegan_loss_{way}")]
    if kind == "stargan":
        classifications = [f"{role}_classification_loss" for role in ("generator", "discriminator")]
        expected += ["reconstruction_loss", *(f"{name}/{name}" for name in classifications)]
    assert summary_tags() == set(expected)


@requirement("GANLOSS-013", CORE, sources.TF_GAN, quick=None)
def test_custom_cycle_loss(api, evaluate):
    """cyclegan_loss adds the given cycle_consistency_loss_fn to both generators."""
    gan = Gan(api, "cyclegan")
    loss = gan.loss(cycle_consistency_loss_fn=lambda model, add_summaries: tf.constant(3.0))
    without = expected_losses("cyclegan", cycle_consistency_loss_weight=0)
    expected = {scope: value + 30 * scope.endswith("Generator") for scope, value in without.items()}
    assert_close(evaluate(gan.by_scope(loss)), expected, "the loss", FLOAT32)


@requirement("GANLOSS-014", CORE, sources.TF_GAN, quick=None)
@table("one_hot", [("one_hot", True), ("many_hot", False)])
def test_custom_stargan_losses(api, evaluate, one_hot):
    """stargan_loss uses the given loss functions, and sums classification over domains if labels are not one-hot."""
    gan = Gan(api, "stargan")
    loss = gan.loss(
        reconstruction_loss_fn=lambda data, reconstructed: tf.constant(0.5),
        classification_loss_fn=lambda logits, onehot_labels: onehot_labels * 6,
        classification_one_hot=one_hot,
    )
    without = expected_losses("stargan", reconstruction_loss_weight=0, classification_loss_weight=0)
    classification = 2 if one_hot else 6
    expected = [without["Generator"] + 5 + classification, without["Discriminator"] + classification]
    assert_close(evaluate(list(loss)), expected, "the losses", FLOAT32)
    with pytest.raises(ValueError):
        gan.loss(classification_one_hot=False)


@requirement("GANLOSS-015", CORE, sources.TF_GAN)
@pytest.mark.parametrize("family", ["least_squares", "relativistic"])
def test_losses_take_a_model(api, evaluate, family):
    """A loss called on a model takes its inputs from the model's fields, and passes its options on."""
    loss_fn, model = getattr(api.losses, f"{family}_discriminator_loss"), Gan(api).model
    options = {"fake_label": -0.4} if family == "least_squares" else {}
    loss = loss_fn(model, **options)
    loss, real, fake = evaluate([loss, model.discriminator_real_outputs, model.discriminator_gen_outputs])
    assert_close(loss, getattr(formulas, f"{family}_discriminator_loss")(real, fake, **options))


@requirement("GANLOSS-030", CORE, sources.TF_GAN)
def test_losses_take_options_from_a_model(api, evaluate):
    """A loss called on a model also takes an option from a field of that name, and refuses to be passed it too."""
    fields = {**Gan(api).model._asdict(), "fake_label": -0.4}
    model = collections.namedtuple("WithOption", fields)(**fields)
    loss = api.losses.least_squares_discriminator_loss(model)
    loss, real, fake = evaluate([loss, model.discriminator_real_outputs, model.discriminator_gen_outputs])
    assert_close(loss, formulas.least_squares_discriminator_loss(real, fake, fake_label=-0.4))
    with pytest.raises(ValueError):
        api.losses.least_squares_discriminator_loss(model, fake_label=0.1)


@requirement("GANLOSS-016", SAFETY, sources.OURS)
@pytest.mark.parametrize("case", ["no_options", "relativistic", "no_scopes"])
def test_any_loss_function_fits(api, evaluate, case):
    """gan_loss passes a loss function only the options that it takes, and needs no scopes on a hand-made model."""
    model = Gan(api).model
    real, fake = evaluate([model.discriminator_real_outputs, model.discriminator_gen_outputs])
    if case == "relativistic":
        loss = api.gan_loss(model, api.losses.relativistic_generator_loss, api.losses.relativistic_discriminator_loss)
        expected = [formulas.relativistic_generator_loss(real, fake), formulas.relativistic_generator_loss(fake, real)]
    elif case == "no_options":
        loss = api.gan_loss(model, lambda model: tf.constant(1.0), lambda model: tf.constant(2.0))
        expected = [1, 2]
    else:
        loss = api.gan_loss(model._replace(generator_scope=None, discriminator_scope=None))
        expected = [-fake.mean(), fake.mean() - real.mean()]
    assert_close(evaluate(list(loss)), expected, "the losses")


COMBINATIONS = {
    # The main gradient is (3, 4) and the adversarial one (2, 0).
    "weight": ({"weight_factor": 0.25}, 0.25),
    "zero_weight": ({"weight_factor": 0.0}, 0),
    "ratio": ({"gradient_ratio": 2.0}, 5 / 2 / 2),
    "zero_ratio": ({"gradient_ratio": 0.0}, 0),
    "epsilon": ({"gradient_ratio": 2.0, "gradient_ratio_epsilon": 0.5}, 5 / 2.5 / 2),
    "variables": ({"gradient_ratio": 2.0}, 3 / 2 / 2),
}


@requirement("GANLOSS-017", CORE, sources.TF_GAN)
@pytest.mark.parametrize("on", ["tensors", "model"])
@pytest.mark.parametrize("case", COMBINATIONS)
def test_combined_loss(api, evaluate, case, on):
    """combine_adversarial_loss weights the adversarial term by a factor, or to a ratio of the gradients' norms."""
    (options, coefficient), a, b = COMBINATIONS[case], variable("a", 1.0), variable("b", 1.0)
    main, adversarial = 3 * a + 4 * b, tf.square(a)
    chosen = [a] if case == "variables" else None
    if on == "tensors":
        combined = api.losses.wargs.combine_adversarial_loss(main, adversarial, variables=chosen, **options)
    else:
        model = api.GANModel(*[None] * 11)._replace(generator_variables=chosen or [a, b])
        combined, other = api.losses.combine_adversarial_loss(api.GANLoss(adversarial, b), model, main, **options)
        assert other is b
    actual = evaluate([combined, *tf.gradients(combined, [a, b])])
    assert_close(actual, [7 + coefficient, 3 + 2 * coefficient, 4], "the loss and its gradients")


@requirement("GANLOSS-018", CORE, sources.TF_GAN)
@pytest.mark.parametrize("on", ["tensors", "model"])
@pytest.mark.parametrize("off", ["neither", "scalar_summaries", "gradient_summaries"])
def test_combined_loss_summaries(api, evaluate, off, on):
    """combine_adversarial_loss summarises both losses and their gradient norms, unless asked not to."""
    a = variable("a", 2.0)
    options = {"weight_factor": 1.0, **({} if off == "neither" else {off: False})}
    if on == "tensors":
        api.losses.wargs.combine_adversarial_loss(3 * a, tf.constant(5.0), scope="both", **options)
    else:
        model = api.GANModel(*[None] * 11)._replace(generator_variables=[a])
        api.losses.combine_adversarial_loss(api.GANLoss(tf.constant(5.0), None), model, 3 * a, **options)
    groups = {
        "scalar_summaries": {"main_loss": 6, "adversarial_loss": 5},
        "gradient_summaries": {"main_loss_gradients": 3, "adversarial_loss_gradients": 0},
    }
    scope = "both" if on == "tensors" else "adversarial_loss"
    expected = {f"{scope}/{tag}": value for name in groups if name != off for tag, value in groups[name].items()}
    assert_close(summary_values(evaluate(tf.summary.merge_all())), expected, "the summaries")


@requirement("GANLOSS-019", CORE, sources.TF_GAN)
@table("options", [("neither", {}), ("both", {"weight_factor": 1.0, "gradient_ratio": 1.0})])
def test_combined_loss_needs_one_weighting(api, options):
    """combine_adversarial_loss needs exactly one of weight_factor and gradient_ratio."""
    combine, loss = api.losses.wargs.combine_adversarial_loss, 2 * variable("a", 1.0)
    with pytest.raises(ValueError):
        combine(loss, loss, **options)


@requirement("GANLOSS-020", SAFETY, sources.OURS)
def test_combined_losses_of_different_shapes(api, evaluate):
    """Combined losses of different shapes are averaged for each example, and must agree in batch size."""
    combine, options = api.losses.wargs.combine_adversarial_loss, {"weight_factor": 2.0, "gradient_summaries": False}
    combined = combine(tensor(ONE.code), tensor(ONE.real), **options)
    assert_close(evaluate(combined), ONE.code.mean(1) + 2 * ONE.real.mean(1))
    with pytest.raises(ValueError):
        combine(tensor(ONE.code), tensor(ONE.real[:3]), **options)


@requirement("GANLOSS-021", CORE, sources.TF_GAN)
def test_cycle_loss_on_a_model(api, evaluate):
    """On a model, the cycle loss keeps to `scope`, adds no summary unasked, and puts each direction in LOSSES."""
    loss = api.losses.cycle_consistency_loss(Gan(api, "cyclegan").model, scope="mine")
    assert loss.name.startswith("mine/") and not summary_tags()
    loss, parts = evaluate([loss, tf.get_collection(tf.GraphKeys.LOSSES)])
    assert len(parts) == 2
    assert_close(loss, np.mean(parts), "the loss")


@requirement("GANLOSS-022", CORE, sources.TF_GAN, quick=None)
def test_stargan_penalty_passes_the_domains(api):
    """A StarGAN's gradient penalty gives the discriminator the number of domains, as the model does."""
    model, given = Gan(api, "stargan").model, []

    def discriminator(data, domains):
        given.append(domains)
        return model.discriminator_fn(data, domains)

    api.stargan_loss(model._replace(discriminator_fn=discriminator))
    assert given == [gans.CLASSES]


@requirement("GANLOSS-023", CORE, sources.TF_GAN)
@pytest.mark.parametrize("option", ["weight_factor", "gradient_ratio"])
def test_combined_loss_at_zero(api, evaluate, option):
    """With either option at 0, combine_adversarial_loss is the main loss, even if the adversarial one is NaN."""
    a = variable("a", 2.0)
    assert evaluate(api.losses.wargs.combine_adversarial_loss(3 * a, np.nan * a, **{option: 0.0})) == 6


@requirement("GANLOSS-024", CORE, sources.TF_GAN)
def test_stargan_penalty_of_ones_own(api):
    """stargan_gradient_penalty_wrapper serves a penalty that takes its options as **kwargs."""

    def penalty(real_data, generated_data, generator_inputs, discriminator_fn, discriminator_scope, **kwargs):
        return real_data, generated_data, kwargs

    model = Gan(api, "stargan").model
    real, generated, options = api.losses.stargan_gradient_penalty_wrapper(penalty)(model, target=2)
    assert real is model.input_data and generated is model.generated_data and options == {"target": 2}


@requirement("GANLOSS-025", SAFETY, sources.OURS)
def test_penalty_draws_from_a_given_generator(api, evaluate):
    """Where the gradient penalty takes an `rng`, its points come from that."""
    penalty = api.losses.wargs.wasserstein_gradient_penalty
    if "rng" not in inspect.signature(penalty).parameters:
        raise Unsupported("rng")
    rng = types.SimpleNamespace(uniform=lambda shape, dtype: tf.fill(shape, tf.constant(0.75, dtype)))
    found = penalty(tf.zeros([2, 1]), tf.fill([2, 1], 4.0), None, lambda data, _: data**2 / 2, "Discriminator", rng=rng)
    assert_close(evaluate(found), (3 - 1) ** 2, "the penalty at 3")

    options = {"epsilon": 16.0, "target": 4.5, "one_sided": True, "weights": 81.0, "reduction": tf.losses.Reduction.SUM}
    options.update(scope="own", loss_collection="own", add_summaries=True, rng=rng)
    found = penalty(tf.zeros([2, 1]), [[4.0], [0.0]], None, lambda data, _: data**2 / 2, "Discriminator", **options)
    assert_close(evaluate(found), 81 * (5 / 4.5 - 1) ** 2, "the penalty at 3 and 0, with every option")
    assert found.name.startswith("own/") and tf.get_collection("own") == [found] and tf.summary.merge_all() is not None


@requirement("GANLOSS-026", SAFETY, sources.OURS, quick=None)
def test_stargan_loss_of_labels_and_logits(api, evaluate):
    """stargan_loss takes a classification loss whose arguments are labels and logits, and refuses another model."""
    gan = Gan(api, "stargan")
    own = gan.loss(classification_loss_fn=lambda labels, scores: tf.losses.softmax_cross_entropy(labels, scores))
    assert_close(evaluate(gan.by_scope(own)), expected_losses("stargan"), "the loss", FLOAT32)
    with pytest.raises(ValueError, match="StarGANModel"):
        api.stargan_loss(tuple(gan.model))


@requirement("GANLOSS-027", CORE, sources.TF_GAN)
def test_a_ratio_without_summaries_of_gradients(api, evaluate):
    """A `gradient_ratio` holds with the other summaries off, and the coefficient that it leads to is summarised."""
    a, options = variable("a", 1.0), {"scalar_summaries": False, "gradient_summaries": False}
    combined = api.losses.wargs.combine_adversarial_loss(12 * a, 2 * a, gradient_ratio=1.5, **options)
    value, summaries = evaluate([combined, tf.summary.merge_all()])
    assert_close(value, 20, "the loss")
    assert_close(summary_values(summaries), {"adversarial_loss/adversarial_coefficient": 4}, "the summaries")


@requirement("GANLOSS-028", CORE, sources.TF_GAN)
def test_the_penalty_takes_the_first_output(api, evaluate):
    """The gradient penalty takes the slope of a discriminator's first output, and `epsilon` keeps it above 0."""
    penalty, data = api.losses.wargs.wasserstein_gradient_penalty, tf.ones([2, 1])
    steep = penalty(data, data, None, lambda x, _: (4 * x, 9 * x), "Discriminator")
    flat = penalty(data, data, None, lambda x, _: 0 * x, "Discriminator", target=2e-5)
    assert_close(evaluate([steep, flat]), [9, 0.25], "the penalties", FLOAT32)


@requirement("GANLOSS-029", SAFETY, sources.OURS)
@pytest.mark.parametrize(
    "name", ["reconstruction_loss_weight", "classification_loss_weight", "gradient_penalty_weight"]
)
def test_stargan_weights_are_checked(api, name):
    """`stargan_loss` refuses a negative weight by its name."""
    model = Gan(api, "stargan").model
    with pytest.raises(ValueError, match=name):
        api.stargan_loss(model, **{name: -0.5})
