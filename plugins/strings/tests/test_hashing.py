"""Hash buckets, fingerprints and feature crosses."""

import numpy as np
import tensorflow as tf

from graphlax.testing import Calls, Case, make_strings, normal, op, table

raw, i64 = tf.raw_ops, np.int64

# FarmHash has a separate code path for each of several ranges of lengths.
TEXTS = make_strings(
    [np.random.default_rng(n).bytes(n) for n in [*range(18), 32, 33, 64, 65, 257, 999]]
)
INDICES = i64([[0, 0], [0, 1], [2, 0], [2, 1], [2, 2]])
WORDS, IDS = make_strings(["a", "", "c", b"d\0", "e"]), i64([3, -1, 1 << 40, 0, 7])


def hash_texts(texts):
    return [
        raw.StringToHashBucket(string_tensor=texts, num_buckets=(1 << 63) - 1),
        tf.strings.to_hash_bucket_fast(texts, 1000),
        tf.strings.to_hash_bucket_strong(texts, 1 << 62, [-5, 1 << 50]),
    ]


def cross_columns(indices, words, ids):
    dense = tf.reshape(tf.tile(words[:2], [3]), [3, 2])
    columns = {"indices": [indices] * 2, "values": [words, ids], "shapes": [i64([3, 3])] * 2}
    dense_ids = ids[:3, None]
    outputs = [raw.SparseCrossV2(**columns, dense_inputs=[dense, dense_ids], sep="+")]
    for is_strong, others in (False, [dense, dense_ids]), (True, [dense]):
        options = {"num_buckets": 100 * is_strong, "strong_hash": is_strong, "salt": i64([1, -2])}
        outputs.append(raw.SparseCrossHashed(**columns, dense_inputs=others, **options))
    inputs = [dense, tf.SparseTensor(indices, words, [3, 3]), dense_ids]
    ragged = tf.RaggedTensor.from_row_splits(ids, i64([0, 2, 3, 5]), validate=False)
    outputs += [
        tf.sparse.cross_hashed(inputs, 1000),
        tf.sparse.cross_hashed([dense[:, :1], dense_ids], hash_key=5),
        raw.SparseCross(
            **columns,
            dense_inputs=[],
            hashed_output=False,
            num_buckets=0,
            hash_key=0,
            out_type=tf.string,
            internal_type=tf.int64,
        ),
        tf.ragged.cross([*inputs, ragged]),
        tf.ragged.cross_hashed([ragged, *inputs], 1000),
    ]
    return tf.nest.flatten(outputs, expand_composites=True)


CASES = {
    "buckets": Calls(hash_texts, [[TEXTS.reshape(4, 6)], [TEXTS[9, ...]], [TEXTS[:0]]]),
    "fingerprint": Case(
        lambda *xs: [tf.fingerprint(x) for x in xs],
        *(TEXTS, TEXTS[:, None], TEXTS.reshape(4, 2, 3), TEXTS[:0], normal(3, 5).T, IDS),
    ),
    "unknown-method": op(
        "Fingerprint", data=TEXTS, method=make_strings("md5"), raises="farmhash64"
    ),
    "crosses": Case(cross_columns, INDICES, WORDS, IDS),
    "cross-of-unordered-rows": Case(
        lambda indices, words: (
            tf.sparse.cross([tf.SparseTensor(indices, words, [3, 3])] * 2).values
        ),
        INDICES[[0, 2, 1, 3, 4]],
        WORDS,
    ),
    "batch-sizes-differ": Case(
        lambda a, b: tf.sparse.cross([a, b]).values,
        WORDS[:, None],
        WORDS[None],
        raises="batch size",
    ),
}
test_matches_tensorflow = table(CASES)
