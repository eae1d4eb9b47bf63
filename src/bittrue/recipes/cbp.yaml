# Constrained backpropagation on ResNet-18 (Kim and Jeong 2021, arXiv 2110.02550).
arch: resnet18.imagenet1k_v1
bits: binary
bn_fold: live
calibration: minmax
level_scale: mean
method: cbp
lr_lambda: 1.0e-4
period: 20
rate_drop: 0.1

# The authors' program has this fixed length. The rate is constant, so a run may be stopped early.
epochs: 1000
batch_size: 64
optimizer_batch_size: 256
optimizer: sgd
momentum: 0.9
lr: 1.0e-3
lr_schedule: constant
warmup: 0
wd: 1.0e-4
distillation: 0
