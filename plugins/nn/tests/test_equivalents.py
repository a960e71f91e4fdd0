"""Ops and formats with no eager CPU kernel in TensorFlow, compared with equivalent programs."""

import numpy as np
import tensorflow as tf

from graphlax.testing import Case, normal, table, uniform

raw = tf.raw_ops
X, W, G = normal(2, 5, 6, 3), normal(2, 3, 3, 4), normal(2, 5, 3, 4)
VOLUME, FILTER_3D = normal(1, 3, 4, 5, 2), normal(2, 2, 2, 2, 2)
BIAS, POSITIVE = normal(4), uniform(0.5, 2, 4)
CONV_ATTRS = {"strides": [1, 1, 2, 1], "padding": "SAME"}
CONV_3D_ATTRS = {"strides": [1] * 5, "padding": "SAME"}
POOL_ATTRS = {"ksize": [1, 2, 3, 1], **CONV_ATTRS}


def make_equivalence_case(name, function, reference, *args):
    """Return a case in which graphlax converts `function` and TensorFlow runs `reference`."""

    def call_function_or_reference(*args):
        return (reference if tf.executing_eagerly() else function)(*args)

    case = Case(call_function_or_reference, *args, modes=["direct", "export"])
    case.op = name
    return case


def make_node_case(name, reference, *args, output_count=1, **attrs):
    """Return a case for an op that `tf.raw_ops` does not expose or refuses to build."""

    def build_node(*inputs):
        graph = tf.compat.v1.get_default_graph()
        # Importing an old GraphDef lowers the graph's producer version, which allows deprecated
        # ops.
        tf.graph_util.import_graph_def(tf.compat.v1.GraphDef(versions={"producer": 6}))
        typed_attrs = attrs if name == "CTCLossV2" else {"T": tf.float32} | attrs
        values = {key: make_attr_value(value) for key, value in typed_attrs.items()}
        return graph.create_op(name, list(inputs), name="node", attrs=values).outputs[:output_count]

    return make_equivalence_case(name, build_node, reference, *args)


def make_attr_value(value):
    is_list = isinstance(value, list)
    items = value if is_list else [value]
    field = {bool: "b", int: "i", float: "f", str: "s", tf.DType: "type"}[type(items[0])]
    convert = {"s": str.encode, "type": lambda dtype: dtype.as_datatype_enum}.get(field)
    items = list(map(convert, items)) if convert else items
    return tf.compat.v1.AttrValue(**{"list": {field: items}} if is_list else {field: items[0]})


def make_nchw_case(name, attrs, **inputs):
    """Return a case that compares the op in NCHW with NHWC. The filter layout is the same."""

    def permute_values_to_nchw(values):
        return np.reshape(values, (4, -1))[[0, 3, 1, 2]].ravel().tolist()

    def run_nhwc_op(*args):
        return getattr(raw, name)(**dict(zip(inputs, args, strict=True)), **attrs)

    def run_nchw_op(*args):
        nchw_inputs = {
            key: arg if key == "filter" else tf.constant(inputs[key].transpose(0, 3, 1, 2))
            for key, arg in zip(inputs, args, strict=True)
        }
        nchw_attrs = {
            key: permute_values_to_nchw(value) if isinstance(value, list) else value
            for key, value in attrs.items()
        }
        return getattr(raw, name)(**nchw_inputs, **nchw_attrs, data_format="NCHW")

    def run_nhwc_op_with_transposes(*args):
        result = run_nhwc_op(*args)
        return result if "Filter" in name else tf.transpose(result, [0, 3, 1, 2])

    return make_equivalence_case(name, run_nchw_op, run_nhwc_op_with_transposes, *inputs.values())


def apply_global_norm(x, mean, variance, offset, scale):
    return tf.nn.batch_normalization(x, mean, variance, offset, scale, 0.01)


def compute_global_norm_grad(x, mean, variance, scale, g):
    sources = [x, mean, variance, tf.zeros_like(mean), scale]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        y = apply_global_norm(*sources)
    return tape.gradient(y, sources, g)


def compute_ctc_loss_blank_first(logits, indices, labels, lengths):
    loss, gradient = raw.CTCLoss(
        inputs=tf.roll(logits, -1, 2),
        labels_indices=indices,
        labels_values=labels - 1,
        sequence_length=lengths,
    )
    return loss, tf.roll(gradient, 1, 2)


def apply_batch_norm_with_relu(x, scale, offset, mean, variance, side_input):
    y, *statistics = raw.FusedBatchNormV3(
        x=x, scale=scale, offset=offset, mean=mean, variance=variance
    )
    return tf.nn.relu(y + side_input), statistics


def apply_conv_2d(x, w):
    return raw.Conv2D(input=x, filter=w, **CONV_ATTRS)


def compute_input_gradient(x, w, g):
    if x.ndim == 4:
        return raw.Conv2DBackpropInput(input_sizes=x.shape, filter=w, out_backprop=g, **CONV_ATTRS)
    return raw.Conv3DBackpropInputV2(input_sizes=x.shape, filter=w, out_backprop=g, **CONV_3D_ATTRS)


def compute_filter_gradient(x, w, g):
    if x.ndim == 4:
        return raw.Conv2DBackpropFilter(input=x, filter_sizes=w.shape, out_backprop=g, **CONV_ATTRS)
    return raw.Conv3DBackpropFilterV2(
        input=x, filter_sizes=w.shape, out_backprop=g, **CONV_3D_ATTRS
    )


EXPLICIT_PADDING_ATTRS = CONV_ATTRS | {
    "padding": "EXPLICIT",
    "explicit_paddings": [0, 0, 1, 0, 2, 1, 0, 0],
}
GLOBAL_NORM_ATTRS = {"variance_epsilon": 0.01, "scale_after_normalization": True}
POOLED = G[..., :3]
ARGMAX = np.int64(np.arange(POOLED.size).reshape(POOLED.shape) * 7 % X.size)
CASES = {
    "nchw-conv": make_nchw_case(
        "Conv2D", EXPLICIT_PADDING_ATTRS | {"dilations": [1, 2, 1, 1]}, input=X, filter=W
    ),
    "nchw-conv-backprop-input": make_nchw_case(
        "Conv2DBackpropInput", CONV_ATTRS | {"input_sizes": list(X.shape)}, filter=W, out_backprop=G
    ),
    "nchw-conv-backprop-filter": make_nchw_case(
        "Conv2DBackpropFilter", CONV_ATTRS | {"filter_sizes": W.shape}, input=X, out_backprop=G
    ),
    "nchw-max": make_nchw_case("MaxPool", POOL_ATTRS, input=X),
    "nchw-max-gradient": make_nchw_case(
        "MaxPoolGrad", POOL_ATTRS, orig_input=X, orig_output=POOLED, grad=POOLED
    ),
    "nchw-average": make_nchw_case("AvgPool", POOL_ATTRS, value=X),
    "nchw-average-gradient": make_nchw_case(
        "AvgPoolGrad", POOL_ATTRS | {"orig_input_shape": list(X.shape)}, grad=POOLED
    ),
    "conv-backprop-input-v2": make_node_case(
        "Conv2DBackpropInputV2", compute_input_gradient, X, W, G, **CONV_ATTRS
    ),
    "conv-backprop-filter-v2": make_node_case(
        "Conv2DBackpropFilterV2", compute_filter_gradient, X, W, G, **CONV_ATTRS
    ),
    "conv-3d-backprop-input-v1": make_node_case(
        "Conv3DBackpropInput", compute_input_gradient, VOLUME, FILTER_3D, VOLUME, **CONV_3D_ATTRS
    ),
    "conv-3d-backprop-filter-v1": make_node_case(
        "Conv3DBackpropFilter", compute_filter_gradient, VOLUME, FILTER_3D, VOLUME, **CONV_3D_ATTRS
    ),
    "top-k-v1": make_node_case("TopK", lambda x: tf.math.top_k(x, 2), X, output_count=2, k=2),
    "approximate-smallest-of-columns": make_equivalence_case(
        "ApproxTopK",
        lambda x: raw.ApproxTopK(input=x, k=2, reduction_dimension=0, is_max_k=False),
        lambda x: (tf.sort(x, 0)[:2], tf.argsort(x, 0)[:2]),
        normal(20, 3),
    ),
    "global-norm": make_node_case(
        "BatchNormWithGlobalNormalization",
        apply_global_norm,
        G,
        BIAS,
        POSITIVE,
        -BIAS,
        BIAS,
        **GLOBAL_NORM_ATTRS,
    ),
    "global-norm-gradient": make_node_case(
        "BatchNormWithGlobalNormalizationGrad",
        compute_global_norm_grad,
        *(G, BIAS, POSITIVE, -BIAS, G[::-1]),
        output_count=5,
        **GLOBAL_NORM_ATTRS,
    ),
    "argmax-second-gradient": make_node_case(
        "MaxPoolGradGradWithArgmax",
        lambda x, g, argmax: tf.gather(tf.reshape(g, [-1]), argmax),
        *(X, -X, ARGMAX),
        include_batch_in_index=True,
        Targmax=tf.int64,
        **POOL_ATTRS,
    ),
    "ctc-v2-blank-index-is-zero": make_node_case(
        "CTCLossV2",
        compute_ctc_loss_blank_first,
        *(normal(5, 1, 4), np.int64([[0, 0], [0, 1]]), np.int32([3, 1]), np.int32([4])),
        output_count=2,
    ),
    "fused-conv": make_node_case(
        "_FusedConv2D",
        lambda x, w, bias, other: tf.nn.leaky_relu(apply_conv_2d(x, w) + bias + other, 0.5),
        *(X, W, BIAS, G),
        fused_ops=["BiasAdd", "Add", "LeakyRelu"],
        leakyrelu_alpha=0.5,
        num_args=2,
        TArgs=[tf.float32] * 2,
        num_host_args=0,
        **CONV_ATTRS,
    ),
    "fused-conv-batch-norm": make_node_case(
        "_FusedConv2D",
        lambda x, w, scale, offset, *moments: apply_global_norm(
            apply_conv_2d(x, w), *moments, offset, scale
        ),
        *(X, W, BIAS, -BIAS, 2 * BIAS, POSITIVE),
        fused_ops=["FusedBatchNorm"],
        epsilon=0.01,
        num_args=4,
        TArgs=[tf.float32] * 4,
        num_host_args=0,
        **CONV_ATTRS,
    ),
    "fused-depthwise": make_node_case(
        "_FusedDepthwiseConv2dNative",
        lambda x, w, bias: tf.nn.relu6(tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME") + bias),
        *(G, normal(2, 2, 4, 1), BIAS),
        fused_ops=["BiasAdd", "Relu6"],
        num_args=1,
        strides=[1] * 4,
        padding="SAME",
    ),
    "fused-matmul": make_node_case(
        "_FusedMatMul",
        lambda a, b, bias: tf.nn.gelu(tf.matmul(a, b, transpose_b=True) + bias),
        *(normal(2, 3), normal(4, 3), BIAS),
        fused_ops=["BiasAdd", "GeluExact"],
        transpose_b=True,
        num_args=1,
    ),
    "fused-batch-norm": make_node_case(
        "_FusedBatchNormEx",
        apply_batch_norm_with_relu,
        *(G, BIAS, -BIAS, BIAS, POSITIVE, G[::-1]),
        output_count=6,
        activation_mode="Relu",
        num_side_inputs=1,
        U=tf.float32,
    ),
}
test_matches_tensorflow = table(CASES)
