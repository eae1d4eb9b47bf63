# MindSpore's quantized ResNet-50: the last 30 epochs of a cosine schedule, from float weights.
arch: resnet50.imagenet1k_v1
bits: w8a8
narrow_range: false
bn_fold: two-conv
bn_momentum: 0.003
freeze_bn_step: 100000
ranges: fixed
calibration: minmax
track_ranges: minmax

epochs: 120
start_epoch: 90
batch_size: 32
optimizer_batch_size: 256
optimizer: sgd
momentum: 0.9
lr: 0.005
lr_schedule: cosine
warmup: 0
wd: 1.0e-4
# It gives 0.1 to the wrong classes alone, which is 0.1 * K / (K - 1) spread over all K = 1000.
label_smoothing: 0.1001001001001
loss_scale: 1024
distillation: 0
seed: 1
keep_last: 50
