# Qualcomm's HTP, through onnxruntime's QNN provider or through encodings for QAIRT's converter.
name: qnn
runtime: qnn
weights:
  bits: [1, 2, 3, 4, 5, 6, 7, 8]
  alone: false
  per_channel: [conv, depthwise]
  packed: false
activations:
  bits: [8, 16]
# Beyond 25, as in a nearly dead channel, the HTP's results are arbitrary.
longest_shift: 22
integer_bits: 16
quantized_operators:
  [add, mul, concat, average_pool, global_pool, clip, sigmoid, hardsigmoid, leaky_relu]
# Their inner tensors would have no range, and the HTP would choose its own.
substituted_operators: [silu, hardswish, batch_norm]
fixed_sigmoid: true
float_linear_output: false
shared_concat: true
# Before opset 20, GELU is spelled with an Erf, which the HTP lacks.
opset: 21
static_batch: true
encodings: 1.0.0
