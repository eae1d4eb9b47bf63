# Qualcomm's HTP, through onnxruntime's QNN provider or through encodings for QAIRT's converter.
name: qnn
runtime: qnn
weights:
  bits: [1, 2, 3, 4, 5, 6, 7, 8]
  per_channel: [conv, depthwise]
  packed: false
activations:
  bits: [8, 16]
integer_bits: 16
quantized_operators:
  [add, mul, concat, average_pool, global_pool, clip, sigmoid, silu, hardswish, hardsigmoid,
   leaky_relu, batch_norm]
float_linear_output: false
shared_concat: true
static_batch: true
encodings: 1.0.0
