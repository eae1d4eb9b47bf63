# OpenVINO's CPU plugin.
name: openvino
runtime: openvino
weights:
  # Without VNNI, 8-bit weights saturate as int8 and run in float as uint8.
  bits: [1, 2, 3, 4, 5, 6, 7]
  packed: false
bias: float
# Its kernels can write floats. A needless quantizer before a transpose even loses the bias.
quantized_outputs: false
quantized_operators: [add, concat, average_pool, global_pool]
# It pads an average with the code 0, whatever the zero point.
symmetric_operators: [average_pool]
channel_gains: true
shared_concat: true
