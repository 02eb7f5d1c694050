"""The five model functions, and the tensor pool."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.oracle import gans as oracle
from trainspec.spec import sources
from trainspec.spec.comparison import assert_close
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.gan_support import FLOAT32, CallableObject, Gan, Gaussian
from trainspec.suite.api.helpers import initialized_session, variable
from trainspec.suite.api.tables import table
from trainspec_fixtures import gans
from trainspec_fixtures.gans import KINDS

GAN_FIELDS = (
    "generator_inputs generated_data generator_variables generator_scope generator_fn real_data "
    "discriminator_real_outputs discriminator_gen_outputs discriminator_variables discriminator_scope discriminator_fn"
)
FIELDS = {
    "GANModel": GAN_FIELDS,
    "InfoGANModel": f"{GAN_FIELDS} structured_generator_inputs predicted_distributions discriminator_and_aux_fn",
    "ACGANModel": f"{GAN_FIELDS} one_hot_labels discriminator_real_classification_logits "
    "discriminator_gen_classification_logits",
    "CycleGANModel": "model_x2y model_y2x reconstructed_x reconstructed_y",
    "StarGANModel": "input_data input_data_domain_label generated_data generated_data_domain_target reconstructed_data "
    "discriminator_input_data_source_predication discriminator_generated_data_source_predication "
    "discriminator_input_data_domain_predication discriminator_generated_data_domain_predication "
    "generator_variables generator_scope generator_fn discriminator_variables discriminator_scope discriminator_fn",
    "GANLoss": "generator_loss discriminator_loss",
    "CycleGANLoss": "loss_x2y loss_y2x",
    "GANTrainOps": "generator_train_op discriminator_train_op global_step_inc_op train_hooks",
    "GANTrainSteps": "generator_train_steps discriminator_train_steps",
}


def names(variables):
    return sorted(item.op.name for item in variables)


def expected_fields(kind, prefix, data):
    weights = gans.initial_weights(kind)
    if kind == "stargan":
        generated = oracle.generate(weights, prefix, data.real, data.targets)
        real, fake = (oracle.discriminate(weights, prefix, value) for value in (data.real, generated))
        return {
            "input_data": data.real,
            "input_data_domain_label": data.labels,
            "generated_data": generated,
            "reconstructed_data": oracle.generate(weights, prefix, generated, data.labels),
            "discriminator_input_data_source_predication": real[0],
            "discriminator_input_data_domain_predication": real[1],
            "discriminator_generated_data_source_predication": fake[0],
            "discriminator_generated_data_domain_predication": fake[1],
        }
    generated = oracle.generate(weights, prefix, data.noise, *([data.code] if kind == "infogan" else []))
    real, fake = (oracle.discriminate(weights, prefix, value, data.noise) for value in (data.real, generated))
    fields = {
        "real_data": data.real,
        "generated_data": generated,
        "discriminator_real_outputs": real[0],
        "discriminator_gen_outputs": fake[0],
    }
    if kind == "infogan":
        return {**fields, "structured_generator_inputs": [data.code]}
    if kind == "acgan":
        fields["one_hot_labels"] = data.labels
        fields["discriminator_real_classification_logits"] = real[1]
        fields["discriminator_gen_classification_logits"] = fake[1]
    return {**fields, "generator_inputs": data.noise}


@requirement("GANMODEL-001", CORE, sources.TF_GAN)
@table("wrap", [("function", lambda network: network), ("object", CallableObject)])
@pytest.mark.parametrize("kind", KINDS)
def test_fields_hold_the_networks_outputs(api, evaluate, kind, wrap):
    """Each model function takes functions or callable objects, and returns its tuple with every tensor in its field."""
    gan = Gan(api, kind, wrap=wrap)
    assert isinstance(gan.model, getattr(api, next(name for name in FIELDS if name.lower() == f"{kind}model")))
    data = gans.batch()
    sides = [data, data._replace(noise=data.real, real=data.noise)]
    for half, prefix, side in zip(gan.halves, gans.prefixes(kind), sides):
        expected = expected_fields(kind, prefix, side)
        assert_close(evaluate({name: getattr(half, name) for name in expected}), expected, "the model", FLOAT32)


@requirement("GANMODEL-002", CORE, sources.TF_GAN)
@table("renamed", [("default", False), ("renamed", True)])
@pytest.mark.parametrize("kind", KINDS)
def test_variables_live_in_their_scopes(api, kind, renamed):
    """A network's variables are made once, under its scope, and the model lists its trainable ones and no others."""
    variable("bystander", 1.0)
    scopes = {"generator_scope": "Maker", "discriminator_scope": "Judge"} if renamed else {}
    outer = {"model_x2y_scope": "There", "model_y2x_scope": "Back"} if renamed and kind == "cyclegan" else {}
    gan = Gan(api, kind, counted=True, **scopes, **outer)
    expected = ["bystander"]
    for half, prefix in zip(gan.halves, [f"{name}/" for name in outer.values()] or gans.prefixes(kind)):
        for role in ("generator", "discriminator"):
            scope = prefix + scopes.get(f"{role}_scope", role.title())
            assert getattr(half, f"{role}_scope").name == scope
            assert names(getattr(half, f"{role}_variables")) == [f"{scope}/b", f"{scope}/w"]
            expected += [f"{scope}/b", f"{scope}/w"]
    assert names(tf.trainable_variables()) == sorted(expected)


def build_with(api, kind, generator=lambda inputs, *_: tf.zeros([4, 2]), outputs=None, **options):
    """A model of networks without variables."""
    logits, data = tf.zeros([4, 1]), tf.zeros([4, 2])
    if outputs is None:
        outputs = {"infogan": (logits, [Gaussian(data)]), "acgan": (logits, data)}.get(kind, logits)
    inputs = {"infogan": (data, [data], [data]), "acgan": (data, data, data)}.get(kind, (data, data))
    return getattr(api, f"{kind}_model")(generator, lambda *_: outputs, *inputs, **options)


@requirement("GANMODEL-003", CORE, sources.TF_GAN)
@pytest.mark.parametrize("kind", KINDS[:4])
def test_shapes_are_checked(api, kind):
    """Generated data of another shape than the real data is a ValueError, unless check_shapes is off."""
    with pytest.raises(ValueError):
        build_with(api, kind, lambda _: tf.zeros([4, 3]))
    if kind != "infogan":
        model = build_with(api, kind, lambda _: tf.zeros([4, 3]), check_shapes=False)
        assert (model.model_y2x if kind == "cyclegan" else model).generated_data.shape.as_list() == [4, 3]


@requirement("GANMODEL-004", CORE, sources.TF_GAN)
@pytest.mark.parametrize(
    "fault", ["acgan-triple", "stargan-triple", "infogan-no_list", "infogan-too_many", "infogan-too_few"]
)
def test_discriminator_outputs_are_checked(api, fault):
    """A discriminator that does not return the pair that its model needs is refused."""
    logits = tf.zeros([4, 1])
    kind, _, how = fault.partition("-")
    outputs = {
        "triple": (logits,) * 3,
        "no_list": (logits, Gaussian(logits)),
        "too_many": (logits, [Gaussian(logits)] * 2),
        "too_few": (logits, []),
    }
    with pytest.raises((ValueError, TypeError)):
        build_with(api, kind, outputs=outputs[how])


@requirement("GANMODEL-005", CORE, sources.TF_GAN)
@pytest.mark.parametrize("form", ["array", "list", "dict"])
def test_inputs_become_tensors(api, evaluate, form):
    """Generator inputs may be an array, or a list or dict of them, and reach both networks as tensors."""
    noise, seen = np.float32([[1, 2]]), []
    inputs, pick = {"array": (noise, ...), "list": ([-noise, noise], 1), "dict": ({"z": noise}, "z")}[form]

    def network(*arguments):
        seen.append(arguments[-1][pick])
        return seen[-1]

    api.gan_model(network, network, noise, inputs)
    assert len(seen) == 3 and all(isinstance(tensor, tf.Tensor) for tensor in seen)
    assert_close(evaluate(seen), [noise] * 3)


@requirement("GANMODEL-006", CORE, sources.TF_GAN)
def test_cyclegan_round_trips(api, evaluate):
    """A CycleGAN reconstructs each domain through one generator and then the other."""
    model, weights, data = Gan(api, "cyclegan").model, gans.initial_weights("cyclegan"), gans.batch()
    there, back = gans.prefixes("cyclegan")
    x, y = evaluate([model.reconstructed_x, model.reconstructed_y])
    assert_close(x, oracle.generate(weights, back, oracle.generate(weights, there, data.noise)), "x", FLOAT32)
    assert_close(y, oracle.generate(weights, there, oracle.generate(weights, back, data.real)), "y", FLOAT32)


@requirement("GANMODEL-007", CORE, sources.TF_GAN)
def test_stargan_draws_target_domains(api, evaluate):
    """A StarGAN joins lists of inputs into one batch, and gives its generator a random one-hot domain for each."""
    counts = []

    def discriminator(data, num_domains):
        counts.append(num_domains)
        return data, data

    data = [np.full((100, 3), value, np.float32) for value in (10, 20)]
    labels = [np.tile(np.float32(label), (100, 1)) for label in ([1, 0, 0], [0, 1, 0])]
    model = api.stargan_model(tf.add, discriminator, data, labels)
    generated, targets = evaluate([model.generated_data, model.generated_data_domain_target])
    assert_close(generated, np.concatenate(data) + targets, "the generated data")
    assert {tuple(row) for row in targets} == {(1, 0, 0), (0, 1, 0), (0, 0, 1)}
    assert counts == [3, 3]
    with pytest.raises(ValueError):
        api.stargan_model(tf.add, discriminator, data[0], tf.zeros([100]))


@requirement("GANMODEL-008", CORE, sources.TF_GAN)
def test_infogan_keeps_both_discriminators(api, evaluate):
    """An InfoGAN's discriminator_fn gives logits alone, and its distributions are those of the generated data."""
    model, weights, data = Gan(api, "infogan").model, gans.initial_weights("infogan"), gans.batch()
    with tf.variable_scope(model.discriminator_scope, reuse=True):
        logits = model.discriminator_fn(model.generated_data, model.generator_inputs)
        _, (again,) = model.discriminator_and_aux_fn(model.generated_data, model.generator_inputs)
    expected = oracle.discriminate(weights, "", oracle.generate(weights, "", data.noise, data.code), data.noise)
    assert_close(evaluate(logits), expected[0], "the logits", FLOAT32)
    assert_close(evaluate([model.predicted_distributions[0].mean, again.mean]), [expected[1]] * 2, "means", FLOAT32)


@requirement("GANMODEL-009", CORE, sources.TF_GAN)
@pytest.mark.parametrize("name", FIELDS)
def test_tuples_keep_their_order(api, name):
    """The tuples can be built by position, with their fields in TF-GAN's order."""
    fields = FIELDS[name].split()
    built = getattr(api, name)(*fields)
    assert [getattr(built, field) for field in fields] == fields


@requirement("GANMODEL-010", SAFETY, sources.OURS)
@pytest.mark.parametrize(
    "scopes", [("Gen", "Gen_critic"), ("Generator", "Generator_1"), ("Net_D", "Net")], ids="+".join
)
def test_scopes_match_whole_components(api, scopes):
    """A scope whose name begins with the other's does not lend it its variables."""
    model = Gan(api, generator_scope=scopes[0], discriminator_scope=scopes[1]).model
    for scope, variables in zip(scopes, (model.generator_variables, model.discriminator_variables)):
        assert names(variables) == [f"{scope}/b", f"{scope}/w"]


def pool_outputs(api, runs, **options):
    """What a pool returns for the inputs 0, 1, 2 and so on."""
    value = tf.placeholder(tf.int32, [])
    pooled = api.features.tensor_pool(value, **options)
    assert pooled.shape.as_list() == []
    with initialized_session() as session:
        return [int(session.run(pooled, {value: number})) for number in range(runs)]


@requirement("GANMODEL-011", CORE, sources.TF_GAN)
@table("size", [("1", 1), ("5", 5), ("default", None)])
def test_pool_returns_history_once_full(api, size):
    """A tensor pool returns its input until it holds pool_size values, and then each earlier value at most once."""
    options = {"pool_size": size} if size else {}
    size = size or 50
    outputs = pool_outputs(api, size + 30, pooling_probability=1.0, **options)
    assert outputs[:size] == list(range(size))
    assert all(output < number for number, output in enumerate(outputs) if number >= size)
    assert len(set(outputs[size:])) == 30


@requirement("GANMODEL-012", CORE, sources.TF_GAN)
@table(
    "options low high",
    [
        ("never", {"pooling_probability": 0.0}, 0, 0),
        ("no_pool", {"pool_size": 0, "pooling_probability": 1.0}, 0, 0),
        ("default", {}, 0.35, 0.65),
    ],
)
def test_pool_is_used_with_its_probability(api, options, low, high):
    """A full pool stores every input, and returns an earlier one with pooling_probability, by default a half."""
    # With 600 samples, the default's bounds are 7 standard deviations away.
    outputs = pool_outputs(api, 600 if high else 30, **{"pool_size": 1, **options})
    ages = np.arange(len(outputs)) - outputs
    assert set(ages) <= {0, 1}
    assert low <= ages.mean() <= high


@requirement("GANMODEL-013", CORE, sources.TF_GAN)
def test_pool_keeps_tuples_together(api):
    """A pool keeps the tensors of a tuple together, names its ops as asked, and refuses a negative size."""
    value = tf.placeholder(tf.float32, [])
    pooled = api.features.tensor_pool((value, -value), pool_size=3, pooling_probability=1.0, name="history")
    assert isinstance(pooled, tuple) and pooled[0].name.startswith("history")
    with initialized_session() as session:
        assert [sum(session.run(pooled, {value: number})) for number in range(12)] == [0] * 12
    with pytest.raises(ValueError):
        api.features.tensor_pool(value, pool_size=-1)


@requirement("GANMODEL-014", SAFETY, sources.OURS)
@table("dtype sampled", [("float64", "float64", "float64"), ("int32", "int32", "float32")])
def test_stargan_labels_in_any_form(api, evaluate, dtype, sampled):
    """A StarGAN's batch size may be unknown. Its random domains have the labels' type, if that is floating."""
    labels = tf.placeholder_with_default(np.eye(3, dtype=dtype)[:2], [None, 3])

    def build(labels):
        return api.stargan_model(lambda data, _: data, lambda data, _: (data, data), tf.zeros([2, 1]), labels)

    targets = evaluate(build(labels).generated_data_domain_target)
    assert (targets.shape, targets.dtype.name) == ((2, 3), sampled)
    for shape in ([2, None], [2, 3, 1], [2]):
        with pytest.raises(ValueError):
            build(tf.placeholder(dtype, shape))


@requirement("GANMODEL-015", SAFETY, sources.OURS)
def test_networks_with_variables_from_before(api):
    """A network's variables are those in its scope, also from before the call, or else those that it holds itself."""
    with tf.variable_scope("Generator"):
        variable("earlier", 1.0)
    critic, data = CallableObject(lambda data, _: data), tf.zeros([2, 1])
    critic.trainable_variables = [variable("held", 1.0)]
    model = api.gan_model(tf.identity, critic, data, data)
    assert (names(model.generator_variables), names(model.discriminator_variables)) == (["Generator/earlier"], ["held"])
