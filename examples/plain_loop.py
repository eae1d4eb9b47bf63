"""Quantization-aware training in a loop of your own: `python examples/plain_loop.py`."""

import torch
import torch.nn.functional as F
from digits import digit_loaders, trained_float_model

import bittrue
from bittrue.training.distillation import Distillation

train_batches, val_batches = digit_loaders()
model = trained_float_model(train_batches)

q = bittrue.prepare(model, next(iter(train_batches))[0], bits="w4a4")
bittrue.calibrate(q, train_batches)

optimizer = torch.optim.Adam(bittrue.param_groups(q), lr=1e-4)
distill = Distillation(model)
q.train()
for _ in range(2):
    for images, labels in train_batches:
        logits = q(images)
        loss = distill(F.cross_entropy(logits, labels), images, logits)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

q.eval()
right = torch.cat([q(images).argmax(1) == labels for images, labels in val_batches])
print(f"top-1 {100 * right.float().mean():.2f}")
bittrue.export(q, "plain_loop.onnx")
print(bittrue.verify(q, "plain_loop.onnx", val_batches))
