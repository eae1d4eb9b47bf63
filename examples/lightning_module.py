"""A prepared model in a LightningModule: `python examples/lightning_module.py [DEVICES]`."""

import sys

import lightning
import torch
import torch.nn.functional as F
from digits import digit_loaders, trained_float_model

import bittrue


class Classifier(lightning.LightningModule):
    def __init__(self, q: bittrue.QuantizedModel) -> None:
        super().__init__()
        # Lightning keeps the mode that it finds, and `prepare` keeps the float model's.
        self.q = q.train()

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        images, labels = batch
        return F.cross_entropy(self.q(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(bittrue.param_groups(self.q), lr=1e-4)


train_batches, val_batches = digit_loaders()
q = bittrue.prepare(trained_float_model(train_batches), next(iter(train_batches))[0], bits="w4a4")
bittrue.calibrate(q, train_batches)

devices = int(sys.argv[1]) if len(sys.argv) > 1 else 1
trainer = lightning.Trainer(max_epochs=2, devices=devices, logger=False, enable_checkpointing=False)
trainer.fit(Classifier(q), train_batches)

if trainer.is_global_zero:
    q.eval()
    right = torch.cat([q(images).argmax(1) == labels for images, labels in val_batches])
    print(f"top-1 {100 * right.float().mean():.2f}")
    bittrue.export(q, "lightning_module.onnx")
    print(bittrue.verify(q, "lightning_module.onnx", val_batches))
