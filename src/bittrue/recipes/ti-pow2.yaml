# TI's quantization-aware training for TIDL, at the settings that its documentation recommends.
arch: mobilenet_v2.imagenet1k_v1
target: tidl-pow2
bits: w8a8
bn_fold: ti
ranges: fixed
calibration: minmax
weight_constraint: true
bias_calibration: 100
track_ranges: histogram
freeze_halfway: true

epochs: 25
epoch_size: 0.1
batch_size: 64
optimizer_batch_size: 64
optimizer: sgd
momentum: 0.9
lr: 1.0e-5
lr_schedule: step
lr_step_size: 30
warmup: 0
wd: 1.0e-4
distillation: 0
