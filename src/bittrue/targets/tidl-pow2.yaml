# TI's TDA4VM: power-of-two ranges with no zero point, which Clip nodes carry in a float graph.
name: tidl-pow2
runtime: integer
power_of_two: true
weights:
  bits: [2, 3, 4, 5, 6, 7, 8]
  alone: false
  # --per-channel-depthwise adds the one exception that the chip has.
  per_channel: []
  narrow: never
  rounding: half_away
activations:
  symmetric: true
  rounding: half_up
bias: narrow
quantized_operators:
  [add, mul, concat, average_pool, global_pool, clip, sigmoid, silu, hardswish, hardsigmoid,
   leaky_relu, batch_norm]
float_linear_output: false
static_batch: true
