"""Many images as one, row by row."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import tensorflow.compat.v1 as tf


def image_grid(
    input_tensor: tf.Tensor, grid_shape: Sequence[int], image_shape: Sequence[int] = (32, 32), num_channels: int = 3
) -> tf.Tensor:
    """Lay out a batch of images, which may be flattened, as [1, height, width, channels]. Shapes are (down, across)."""
    images, image = tf.convert_to_tensor(input_tensor), [*map(int, image_shape), int(num_channels)]
    if not any(images.shape[1:].is_compatible_with(shape) for shape in (image, [int(np.prod(image))])):
        raise ValueError(f"A batch of the shape {images.shape} does not hold images of the shape {image}.")
    return _tiled(tf, images, images.shape.as_list()[0], grid_shape, image)[None]


def python_image_grid(input_array: np.ndarray, grid_shape: Sequence[int]) -> np.ndarray:
    """As `image_grid` in NumPy, from [batch, height, width, channels] to [height, width, channels]."""
    if np.ndim(input_array) != 4:
        raise ValueError(f"Expected [batch, height, width, channels], not the shape {np.shape(input_array)}.")
    count, *image = np.shape(input_array)
    return np.asarray(_tiled(np, input_array, count, grid_shape, image))


def image_reshaper(images: Any, num_cols: int | None = None) -> tf.Tensor:
    """As `image_grid`, for a batch or a list of images with 1 or 3 channels. Places left over are black.

    By default the grid is about square.
    """
    images = tf.convert_to_tensor(images) if tf.is_tensor(images) else tf.stack(list(images))
    if not (images.shape.ndims == 4 and images.shape.is_fully_defined() and images.shape.as_list()[3] in (1, 3)):
        raise ValueError(f"Expected images of a known shape with 1 or 3 channels, not a batch of {images.shape}.")
    count, height, width, channels = images.shape.as_list()
    columns = num_cols or math.ceil(math.sqrt(count))
    padded = tf.pad(images, [[0, -count % columns], [0, 0], [0, 0], [0, 0]])
    return image_grid(padded, (math.ceil(count / columns), columns), (height, width), channels)


def _tiled(library: Any, images: Any, count: int | None, grid: Sequence[int], image: Sequence[int]) -> Any:
    (rows, columns), (height, width, channels) = grid, image
    if count not in (None, rows * columns):
        raise ValueError(f"A grid of {rows} by {columns} needs {rows * columns} images, and the batch has {count}.")
    cells = library.reshape(images, [rows, columns, height, width, channels])
    return library.reshape(library.transpose(cells, [0, 2, 1, 3, 4]), [rows * height, columns * width, channels])
