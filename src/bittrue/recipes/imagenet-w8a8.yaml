# A starting point for all of ImageNet. It has not been run there, and its rates are not tuned.
arch: timm/resnet18.a1_in1k
bits: w8a8
calibration_images: 1024

epochs: 1
batch_size: 256
optimizer_batch_size: 256
lr: 1.0e-5
range_lr: 1.0e-4
