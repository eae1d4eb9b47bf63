# A starting point for all of ImageNet. It has not been run there, and its rates are not tuned.
arch: timm/resnet18.a1_in1k
bits: w4a4
calibration_images: 1024

epochs: 20
batch_size: 256
optimizer_batch_size: 256
lr: 2.0e-4
range_lr: 3.0e-4
