"""Adds a GAN's summaries to the graph, under TF-GAN's tags."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import tensorflow.compat.v1 as tf

from trainlib.gan.eval.grids import image_grid, image_reshaper
from trainlib.gan.scopes import split_by_owner
from trainlib.gan.tuples import CycleGANModel

_NETWORKS = ("generator", "discriminator")


def add_gan_model_image_summaries(gan_model: Any, grid_size: int = 4, model_summaries: bool = True) -> None:
    """Square grids of real and generated images. With `model_summaries`, also `add_gan_model_summaries`."""
    if isinstance(gan_model, CycleGANModel):
        raise ValueError("A CycleGAN has two kinds of images. Show them with add_cyclegan_image_summaries.")
    for name in ("real_data", "generated_data"):
        images = _images(gan_model, name)
        _, height, width, channels = images.shape.as_list()
        _show(name, image_grid(_first(images, grid_size**2), (grid_size, grid_size), (height, width), channels))
    if model_summaries:
        add_gan_model_summaries(gan_model)


def add_image_comparison_summaries(gan_model: Any, num_comparisons: int = 2, display_diffs: bool = False) -> None:
    """For a generator from images to images: rows of inputs, outputs and targets, and how far the last two differ."""
    names = "generator_inputs", "generated_data", "real_data"
    rows = [_first(_images(gan_model, name), num_comparisons) for name in names]
    if display_diffs:
        distance = tf.abs(tf.cast(rows[1], tf.float32) - tf.cast(rows[2], tf.float32))
        rows.append(tf.cast(distance, rows[1].dtype))
    _show("image_comparison", image_reshaper(tf.concat(rows, 0), int(rows[0].shape[0])))


def add_cyclegan_image_summaries(cyclegan_model: Any) -> None:
    """For each direction: an input, its translation and its reconstruction."""
    if not isinstance(cyclegan_model, CycleGANModel):
        raise ValueError(f"Expected a CycleGANModel, not a {type(cyclegan_model).__name__}.")
    for direction in ("x2y", "y2x"):
        model = getattr(cyclegan_model, f"model_{direction}")
        stages = [_images(model, "generator_inputs"), _images(model, "generated_data")]
        stages.append(_images(cyclegan_model, f"reconstructed_{direction[0]}"))
        with tf.name_scope(f"{direction}_image_comparison_summaries"):
            _show("image_comparison", image_reshaper(tf.concat([_first(stage, 1) for stage in stages], 0), 3))


def add_stargan_image_summaries(stargan_model: Any, num_images: int = 2, display_diffs: bool = False) -> None:
    """For each of some inputs, a row of it in every domain. With `display_diffs`, a second row has the changes."""
    inputs, labels = _images(stargan_model, "input_data"), stargan_model.input_data_domain_label
    domains = labels.shape.with_rank(2).as_list()[1]
    if domains is None:
        raise ValueError(f"The number of domains is not known: the labels have the shape {labels.shape}.")
    sheets = []
    for image in tf.unstack(_first(inputs, num_images)):
        with tf.variable_scope(stargan_model.generator_scope, reuse=True), _without_update_ops():
            moved = stargan_model.generator_fn(tf.stack([image] * domains), tf.eye(domains))
        cells = [image[None], moved]
        if display_diffs:
            cells += [tf.zeros_like(image)[None], moved - image]
        sheets.append(image_reshaper(tf.concat(cells, 0), domains + 1))
    tf.summary.image("stargan_image_generation", tf.concat(sheets, 0), max_outputs=num_images)


def add_gan_model_summaries(gan_model: Any) -> None:
    """A histogram of each variable."""
    for model in _pairs(gan_model, "summaries"):
        for network in _NETWORKS:
            with tf.name_scope(f"{network}_variables"):
                for variable in getattr(model, f"{network}_variables"):
                    tf.summary.histogram(variable.name.replace(":", "_"), variable)


def add_regularization_loss_summaries(gan_model: Any) -> None:
    """The sum of each network's regularization losses."""
    for model in _pairs(gan_model, "regularization_loss_summaries"):
        scopes = [getattr(model, f"{network}_scope") for network in _NETWORKS]
        owned, _ = split_by_owner(tf.losses.get_regularization_losses(), scopes)
        for network, scope, losses in zip(_NETWORKS, scopes, owned):
            if scope:
                tf.summary.scalar(f"{network}_regularization_loss", tf.add_n(losses) if losses else 0.0)


def _pairs(model: Any, purpose: str) -> Iterator[Any]:
    """The model, or each of a CycleGAN's two, inside its name scope."""
    if not isinstance(model, CycleGANModel):
        yield model
        return
    for direction in ("x2y", "y2x"):
        with tf.name_scope(f"cyclegan_{direction}_{purpose}"):
            yield getattr(model, f"model_{direction}")


@contextlib.contextmanager
def _without_update_ops() -> Iterator[None]:
    """A summary's batch must not move the statistics."""
    updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    yield
    tf.get_collection_ref(tf.GraphKeys.UPDATE_OPS)[:] = updates


def _images(model: Any, field: str) -> tf.Tensor:
    images = getattr(model, field)
    if images.shape.ndims != 4 or not images.shape[1:].is_fully_defined():
        raise ValueError(f"{field} must be a batch of images of a known shape, but has the shape {images.shape}.")
    return images


def _first(images: tf.Tensor, count: int) -> tf.Tensor:
    """At most `count`. Where the batch's size is not known until it is run, a short one is filled up with black."""
    size, *image = images.shape.as_list()
    count = min(count, size or count)
    filled = tf.pad(images[:count], [[0, count], [0, 0], [0, 0], [0, 0]])
    return tf.ensure_shape(filled[:count], [count, *image])


def _show(tag: str, grid: tf.Tensor) -> None:
    tf.summary.image(tag, grid, max_outputs=1)
