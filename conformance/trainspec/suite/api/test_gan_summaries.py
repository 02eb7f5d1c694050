"""A GAN's summaries, and grids of images."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from trainspec.spec import sources
from trainspec.spec.requirement import CORE, SAFETY, requirement
from trainspec.suite.api.helpers import initialized_session, summary_values
from trainspec.suite.api.tables import table

# Six images of 2 by 3, in which every pixel differs.
IMAGES = np.arange(36, dtype="float32").reshape(6, 2, 3, 1)


def sheet(rows):
    return np.concatenate([np.concatenate(list(row), 1) for row in rows])


def adding(amount):
    def network(inputs, *_):
        return inputs + tf.get_variable("shift", initializer=amount, regularizer=lambda weight: 2 * weight)

    return network


def critic(inputs, *_):
    return tf.reduce_mean(adding(7.0)(inputs), [1, 2])


def image_model(api):
    return api.gan_model(adding(100.0), critic, tf.constant(IMAGES + 300), tf.constant(IMAGES))


def flat_model(api):
    return api.gan_model(adding(100.0), critic, tf.constant(IMAGES[..., 0]), tf.constant(IMAGES[..., 0]))


def cycle_model(api):
    return api.cyclegan_model(adding(100.0), critic, tf.constant(IMAGES), tf.constant(IMAGES + 300))


def summarised():
    """Images as they go into their summaries, which scale them, and other values as they come out. By tag."""
    summaries = tf.get_collection(tf.GraphKeys.SUMMARIES)
    with initialized_session() as session:
        images = {one.op.name: session.run(one.op.inputs[1]) for one in summaries if one.op.type == "ImageSummary"}
        others = [summary_values(session.run(one)) for one in summaries if one.op.type != "ImageSummary"]
    return images, {tag: value for values in others for tag, value in values.items()}


def assert_images(actual, expected):
    assert {tag: image.tolist() for tag, image in actual.items()} == {
        tag: [image.tolist()] for tag, image in expected.items()
    }


@requirement("GANEVAL-001", CORE, sources.TF_GAN)
@pytest.mark.parametrize("form", ["images", "flattened", "numpy"])
def test_grid(api, evaluate, form):
    """A grid holds the batch row by row, and needs as many images as it has places."""

    def grid(shape):
        if form == "numpy":
            return api.eval.python_image_grid(IMAGES, shape)
        images = tf.constant(IMAGES if form == "images" else IMAGES.reshape(6, -1))
        return evaluate(api.eval.image_grid(images, shape, (2, 3), 1))[0]

    assert np.array_equal(grid((2, 3)), sheet([IMAGES[:3], IMAGES[3:]]))
    with pytest.raises(ValueError):
        grid((2, 2))


@requirement("GANEVAL-002", CORE, sources.TF_GAN)
@table(
    "count columns rows",
    [
        ("square", 4, None, [[0, 1], [2, 3]]),
        ("padded", 5, None, [[0, 1, 2], [3, 4, -1]]),
        ("given", 3, 1, [[0], [1], [2]]),
    ],
)
def test_reshaper(api, evaluate, count, columns, rows):
    """`image_reshaper` fills `num_cols` columns, or makes the grid about square, and pads it with black."""
    cells = np.concatenate([IMAGES[:count], 0 * IMAGES[:1]])
    for images in (tf.constant(IMAGES[:count]), list(map(tf.constant, IMAGES[:count]))):
        assert np.array_equal(evaluate(api.eval.image_reshaper(images, columns)), [sheet(cells[rows,])])


@requirement("GANEVAL-003", CORE, sources.TF_GAN)
@pytest.mark.parametrize("with_variables", [False, True])
def test_model_images(api, with_variables):
    """The first real and generated images are shown as square grids, with or without the variables' histograms."""
    api.eval.add_gan_model_image_summaries(image_model(api), grid_size=2, model_summaries=with_variables)
    images, others = summarised()
    grid = sheet([IMAGES[:2], IMAGES[2:4]])
    assert_images(images, {"real_data": grid + 300, "generated_data": grid + 100})
    histograms = {"generator_variables/Generator/shift_0": 100, "discriminator_variables/Discriminator/shift_0": 7}
    assert others == (histograms if with_variables else {})


@requirement("GANEVAL-004", CORE, sources.TF_GAN)
@pytest.mark.parametrize("display_diffs", [False, True])
def test_comparison(api, display_diffs):
    """The comparison has a row each of inputs, outputs and targets, and if asked, of the last two's distance."""
    api.eval.add_image_comparison_summaries(image_model(api), 3, display_diffs)
    rows = [IMAGES[:3], IMAGES[:3] + 100, IMAGES[:3] + 300, 0 * IMAGES[:3] + 200]
    assert_images(summarised()[0], {"image_comparison": sheet(rows[: 3 + display_diffs])})


@requirement("GANEVAL-005", CORE, sources.TF_GAN)
def test_cyclegan_images(api):
    """Each direction of a CycleGAN shows an input, its translation and its reconstruction. Other models are refused."""
    model = cycle_model(api)
    api.eval.add_cyclegan_image_summaries(model)
    row = sheet([[IMAGES[0] + shift for shift in (0, 100, 200)]])
    tag = "_image_comparison_summaries/image_comparison"
    assert_images(summarised()[0], {f"x2y{tag}": row, f"y2x{tag}": row + 300})
    for function, wrong in [
        (api.eval.add_cyclegan_image_summaries, model.model_x2y),
        (api.eval.add_gan_model_image_summaries, model),
    ]:
        with pytest.raises(ValueError):
            function(wrong)


@requirement("GANEVAL-006", CORE, sources.TF_GAN)
@pytest.mark.parametrize("display_diffs", [False, True])
def test_stargan_images(api, display_diffs):
    """A StarGAN's inputs are each shown in every domain, and if asked, with the changes below."""

    def generator(images, domains):
        return adding(100.0)(images) + tf.cast(tf.argmax(domains, 1), tf.float32)[:, None, None, None]

    model = api.stargan_model(
        generator,
        lambda images, _: (critic(images)[:, 0], critic_of_domains(images)),
        tf.constant(IMAGES),
        tf.one_hot([0] * 6, 2),
    )
    api.eval.add_stargan_image_summaries(model, 3, display_diffs)
    rows = [[[one, one + 100, one + 101], [0 * one, 0 * one + 100, 0 * one + 101]] for one in IMAGES[:3]]
    assert np.array_equal(
        summarised()[0]["stargan_image_generation"], [sheet(one[: 1 + display_diffs]) for one in rows]
    )


def critic_of_domains(images):
    return images[:, 0, :2, 0]


@requirement("GANEVAL-007", CORE, sources.TF_GAN)
def test_regularizers(api):
    """Each network's regularizers are summarised as their sum."""
    api.eval.add_regularization_loss_summaries(image_model(api))
    assert summarised()[1] == {"generator_regularization_loss": 200, "discriminator_regularization_loss": 14}


@requirement("GANEVAL-008", CORE, sources.TF_GAN)
def test_cyclegan_variables(api):
    """A CycleGAN's histograms are tagged by direction."""
    api.eval.add_gan_model_summaries(cycle_model(api))
    tags = sorted(tag.rpartition("_variables/")[0] for tag in summarised()[1])
    assert tags == [
        f"cyclegan_{way}_summaries/{net}" for way in ("x2y", "y2x") for net in ("discriminator", "generator")
    ]


@requirement("GANEVAL-009", SAFETY, sources.OURS)
def test_regularizers_of_nested_names(api):
    """A network whose scope begins with the other's name is not counted as part of it."""
    data = tf.constant(IMAGES)
    api.eval.add_regularization_loss_summaries(api.gan_model(adding(100.0), critic, data, data, "Net", "Net_critic"))
    assert summarised()[1] == {"generator_regularization_loss": 200, "discriminator_regularization_loss": 14}


@requirement("GANEVAL-010", CORE, sources.TF_GAN)
@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
def test_comparison_of_one_image(api, dtype):
    """A batch of one is shown too, and images keep their type, since a summary scales floats and not bytes."""
    image = tf.constant(IMAGES[:1].astype(dtype))
    api.eval.add_image_comparison_summaries(api.GANModel(*[image] * len(api.GANModel._fields)))
    shown = summarised()[0]["image_comparison"]
    assert shown.dtype == dtype and shown.sum() == 3 * IMAGES[0].sum()


@requirement("GANEVAL-011", SAFETY, sources.OURS)
def test_short_batch_is_shown(api):
    """A last batch that is too short for the grid leaves places black, and does not end training."""
    images = tf.placeholder_with_default(IMAGES[:3], [None, 2, 3, 1])
    api.eval.add_gan_model_image_summaries(api.gan_model(adding(0.0), critic, images, images), 2, False)
    grid = sheet([IMAGES[:2], [IMAGES[2], 0 * IMAGES[0]]])
    assert_images(summarised()[0], {"real_data": grid, "generated_data": grid})


@requirement("GANEVAL-012", CORE, sources.TF_GAN)
@table(
    "call",
    [
        ("other_image_shape", lambda api: api.eval.image_grid(tf.constant(IMAGES), (2, 3), (3, 3), 1)),
        ("no_channel_axis", lambda api: api.eval.python_image_grid(IMAGES[..., 0], (2, 3))),
        ("two_channels", lambda api: api.eval.image_reshaper(tf.zeros([4, 2, 2, 2]))),
        ("flat_data", lambda api: api.eval.add_gan_model_image_summaries(flat_model(api), 1)),
    ],
)
def test_what_is_no_image_is_refused(api, call):
    """Data that does not have the shape of the images asked for is a `ValueError`."""
    with pytest.raises(ValueError):
        call(api)


@requirement("GANEVAL-013", CORE, sources.TF_GAN)
def test_default_sizes(api, evaluate):
    """Unless told otherwise, a grid takes colour images of 32 by 32, and a model shows 4 by 4 and compares two."""
    assert evaluate(api.eval.image_grid(tf.zeros([2, 32 * 32 * 3]), (1, 2))).shape == (1, 32, 64, 3)
    images = tf.zeros([25, 2, 3, 1])
    model = api.gan_model(adding(1.0), critic, images, images)
    api.eval.add_gan_model_image_summaries(model)
    api.eval.add_image_comparison_summaries(model)
    shapes = {tag: image.shape[1:3] for tag, image in summarised()[0].items()}
    assert shapes == {"real_data": (8, 12), "generated_data": (8, 12), "image_comparison": (6, 6)}


def star_model(api, generator, images, labels):
    return api.stargan_model(
        generator, lambda images, _: (critic(images)[:, 0], critic_of_domains(images)), images, labels
    )


def image_limits():
    return {one.op.name: one.op.get_attr("max_images") for one in tf.get_collection(tf.GraphKeys.SUMMARIES)}


@requirement("GANEVAL-014", CORE, sources.TF_GAN, quick=None)
def test_colour_images(api, evaluate):
    """Images of three channels are shown in colour, and each summary holds just its grids."""
    colour = np.concatenate([IMAGES, IMAGES + 50, IMAGES + 100], 3)
    grid = sheet([colour[:3], colour[3:]])
    assert np.array_equal(evaluate(api.eval.image_reshaper(tf.constant(colour))), [grid])
    model = star_model(api, adding(0.0), tf.constant(colour), tf.one_hot([0] * 6, 2))
    api.eval.add_stargan_image_summaries(model)
    api.eval.add_image_comparison_summaries(api.GANModel(*[tf.constant(colour)] * len(api.GANModel._fields)))
    assert image_limits() == {"stargan_image_generation": 2, "image_comparison": 1}
    assert np.array_equal(summarised()[0]["stargan_image_generation"], [sheet([[one] * 3]) for one in colour[:2]])


@requirement("GANEVAL-015", CORE, sources.TF_GAN)
def test_networks_without_regularizers(api):
    """A network without regularizers is summarised as 0, and one without a scope is not summarised."""
    data = tf.constant(IMAGES)
    model = api.gan_model(tf.identity, critic, data, data)
    api.eval.add_regularization_loss_summaries(model._replace(discriminator_scope=None))
    assert summarised()[1] == {"generator_regularization_loss": 0}


@requirement("GANEVAL-016", SAFETY, sources.OURS)
def test_a_summary_adds_no_update_op(api):
    """A StarGAN's image summary, which calls the generator again, adds no update op, and removes none."""

    def generator(images, _):
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.no_op())
        return adding(1.0)(images)

    model = star_model(api, generator, tf.constant(IMAGES), tf.one_hot([0] * 6, 2))
    before = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    api.eval.add_stargan_image_summaries(model)
    assert before and tf.get_collection(tf.GraphKeys.UPDATE_OPS) == before


@requirement("GANEVAL-017", SAFETY, sources.OURS)
def test_a_shape_that_is_refused_is_shown(api):
    """An error about images shows the shape or the counts that do not fit."""
    grid, unknown = api.eval.python_image_grid, tf.placeholder(tf.float32, [6, None, 3, 1])
    flat = api.GANModel(*[tf.zeros([6, 5])] * len(api.GANModel._fields))
    stars = star_model(api, adding(1.0), tf.constant(IMAGES), tf.one_hot([0] * 6, 2))
    labels = tf.placeholder(tf.float32, [6, None])
    for call, shown in [
        (lambda: grid(IMAGES, (3, 4)), r"(\b12\b|\(3, 4\)).*\b6\b"),
        (lambda: grid(IMAGES[..., 0], (2, 3)), r"\(6, 2, 3\)"),
        (lambda: grid(IMAGES[None], (1, 1)), r"\(1, 6, 2, 3, 1\)"),
        (lambda: api.eval.image_grid(IMAGES, (2, 3), (3, 2), 1), r"\(6, 2, 3, 1\)"),
        (lambda: api.eval.image_reshaper(tf.zeros([6, 2, 3])), r"\(6, 2, 3\)"),
        (lambda: api.eval.image_reshaper(tf.zeros([6, 2, 3, 1, 1])), r"\(6, 2, 3, 1, 1\)"),
        (lambda: api.eval.image_reshaper(unknown), r"\(6, (None|\?), 3, 1\)"),
        (lambda: api.eval.add_gan_model_image_summaries(flat), r"\(6, 5\)"),
        (lambda: api.eval.add_gan_model_image_summaries(flat._replace(real_data=unknown)), r"\(6, (None|\?), 3, 1\)"),
        (
            lambda: api.eval.add_stargan_image_summaries(stars._replace(input_data_domain_label=labels)),
            r"\(6, (None|\?)\)",
        ),
    ]:
        with pytest.raises(ValueError, match=shown):
            call()
