"""Models that take text, examples, images or ids. A builder receives the batch size."""

import numpy as np
import tensorflow as tf

from benchmarks.workloads.serving import Workload

layers = tf.keras.layers

WORDS = np.array([f"word{index}" for index in range(20_000)])
ID_COUNT = 1_000_000


class SignatureModule(tf.Module):
    """Tracks `dependencies`, so that a SavedModel of `function` contains their tables."""

    def __init__(self, function, *dependencies):
        self.function, self.dependencies = function, dependencies

    def __call__(self, *args):
        return self.function(*args)


def build_text_classifier(batch_size: int) -> Workload:
    vectorize = layers.TextVectorization(vocabulary=list(WORDS[:15_000]))
    model = tf.keras.Sequential(
        [layers.Embedding(15_002, 64), layers.GlobalAveragePooling1D(), layers.Dense(4)]
    )

    def draw_request(generator):
        lengths = generator.integers(5, 40, batch_size)
        return (np.array([" ".join(generator.choice(WORDS, n)).encode() for n in lengths], object),)

    module = SignatureModule(
        lambda texts: model(vectorize(texts)), vectorize._lookup_layer.lookup_table
    )
    return module, [tf.TensorSpec([None], tf.string, "texts")], draw_request


def build_jpeg_classifier(batch_size: int) -> Workload:
    convolutions = [layers.Conv2D(width, 3, 2, activation="relu") for width in (16, 32, 64)]
    model = tf.keras.Sequential([*convolutions, layers.GlobalAveragePooling2D(), layers.Dense(10)])

    def decode_image(contents):
        return tf.image.resize(tf.io.decode_jpeg(contents, 3), (64, 64)) / 255

    def encode_image(generator):
        pixels = tf.image.resize(
            generator.uniform(0, 255, (8, 8, 3)), generator.integers(96, 256, 2)
        )
        return tf.io.encode_jpeg(tf.cast(pixels, tf.uint8)).numpy()

    images = np.array([encode_image(np.random.default_rng(seed)) for seed in range(100)], object)
    return (
        lambda files: model(tf.map_fn(decode_image, files, fn_output_signature=tf.float32)),
        [tf.TensorSpec([None], tf.string, "files")],
        lambda generator: (generator.choice(images, batch_size),),
    )


def build_recommender(batch_size: int) -> Workload:
    ids = np.random.default_rng(0).choice(2**40, ID_COUNT, replace=False)
    initializer = tf.lookup.KeyValueTensorInitializer(ids, np.arange(1, ID_COUNT + 1))
    table, embed = tf.lookup.StaticHashTable(initializer, 0), layers.Embedding(ID_COUNT + 1, 16)
    model = tf.keras.Sequential([layers.Dense(64, activation="relu"), layers.Dense(1)])

    def score_items(history, item):
        user = tf.reduce_mean(embed(table.lookup(history)), 1)
        return model(tf.concat([user, embed(table.lookup(item))], 1))

    def draw_request(generator):
        history_shape = batch_size, generator.integers(5, 30)
        return generator.choice(ids, history_shape), generator.choice(ids, batch_size)

    specs = [
        tf.TensorSpec([None, None], tf.int64, "history"),
        tf.TensorSpec([None], tf.int64, "item"),
    ]
    return SignatureModule(score_items, table), specs, draw_request


WORKLOADS = {
    "text_classifier": build_text_classifier,
    "jpeg_classifier": build_jpeg_classifier,
    "recommender": build_recommender,
}
