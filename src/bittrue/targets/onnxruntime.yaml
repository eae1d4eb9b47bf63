# onnxruntime's CPU provider, with default session options.
name: onnxruntime
runtime: onnxruntime
weights:
  # x86 processors without VNNI saturate when they multiply uint8 by int8.
  signed: false
activations:
  bits: [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
quantized_operators:
  [add, mul, concat, average_pool, global_pool, clip, sigmoid, silu, hardswish, hardsigmoid,
   leaky_relu, batch_norm]
# A float Clip or Pad next to a convolution keeps it off the integer kernel.
clip_codes: true
channel_gains: true
