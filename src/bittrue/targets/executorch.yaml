# ExecuTorch's XNNPACK backend.
name: executorch
runtime: executorch
weights:
  bits: [1, 2, 3, 4, 5, 6, 7, 8]
  alone: false
activations:
  signed: true
# A bias travels through lowering as float32, which must give the same integer back.
bias_bits: 22
longest_shift: 31
quantized_operators: [add, mul, concat, global_pool]
float_linear_output: false
channel_gains: true
shared_concat: true
static_batch: true
