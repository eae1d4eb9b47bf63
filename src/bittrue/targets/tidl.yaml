# TI's AM62A, AM67A, AM68A and AM69A, which import QDQ models as they are.
name: tidl
runtime: tidl
weights:
  bits: [1, 2, 3, 4, 5, 6, 7, 8]
  alone: false
  packed: false
quantized_operators:
  [add, mul, concat, average_pool, global_pool, clip, sigmoid, silu, hardswish, hardsigmoid,
   leaky_relu, batch_norm]
symmetric_operators:
  [quantize, mul, max_pool, average_pool, global_pool, slice, pad, clip, sigmoid, silu, hardswish,
   hardsigmoid, leaky_relu, batch_norm]
float_linear_output: false
static_batch: true
