# AIMET's range-learning example: weights and ranges train together from a min-max start.
arch: mobilenet_v2.imagenet1k_v1
bits: w8a8
per_tensor: true
narrow_range: false
bn_fold: static
calibration: minmax
encodings: 1.0.0

epochs: 1
batch_size: 128
optimizer_batch_size: 128
optimizer: adam
lr: 1.0e-6
range_lr: 1.0e-6
lr_schedule: constant
warmup: 0
wd: 0
distillation: 0
seed: 0
deterministic: true
