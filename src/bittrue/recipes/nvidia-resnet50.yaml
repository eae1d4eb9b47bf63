# NVIDIA's ResNet-50 v1.5 in float, for 90 epochs. Its 250-epoch recipe adds `mixup: 0.2`.
arch: resnet50
pretrained: none
init: fan-in
bits: float

epochs: 90
batch_size: 256
optimizer_batch_size: 2048
optimizer: sgd
momentum: 0.875
lr: 2.048
lr_schedule: cosine
warmup: 8
wd: 3.0517578125e-5
label_smoothing: 0.1
loss_scale: 128
