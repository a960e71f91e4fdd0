"""The `tf.function` importer. No other part of the compiler imports TensorFlow."""
