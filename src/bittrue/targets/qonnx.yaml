# QONNX, for FINN and hls4ml: no zero points, and unsigned codes after a ReLU.
name: qonnx
runtime: qonnx
weights:
  bits: [1, 2, 3, 4, 5, 6, 7, 8]
activations:
  bits: [1, 2, 3, 4, 5, 6, 7, 8]
  symmetric: true
# The compilers fold it into their thresholds.
bias: float
quantized_operators:
  [add, mul, concat, average_pool, global_pool, clip, sigmoid, silu, hardswish, hardsigmoid,
   leaky_relu, batch_norm]
static_batch: true
