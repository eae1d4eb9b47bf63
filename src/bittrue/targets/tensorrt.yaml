# TensorRT's explicit quantization: int8 with no zero point, on the inputs of weighted layers.
name: tensorrt
runtime: tensorrt
weights:
  bits: [1, 2, 3, 4, 5, 6, 7, 8]
  packed: false
activations:
  symmetric: true
  signed: true
bias: float
quantized_operators: [add, average_pool, global_pool]
quantized_outputs: false
# The convolution, the sum and the ReLU after it then fuse into one kernel.
residual: shortcut
channel_gains: true
