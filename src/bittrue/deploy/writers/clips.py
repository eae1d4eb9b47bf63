"""Float ONNX whose parameters lie on their grids, alone or with each range as a Clip."""

from bittrue.deploy.writers.base import Writer
from bittrue.graph.layer import Layer
from bittrue.graph.weighted import Weighted


class OnGridWriter(Writer):
    """A converter that rounds these weights to the same grids gets the trained codes back."""

    def operands(self, layer: Layer) -> list[str]:
        if not (isinstance(layer, Weighted) and layer.weight_quantizer):
            return super().operands(layer)
        codes, grid, bias, bias_scale = self.deployed(layer)
        weight = codes * grid.scale.view(-1, *[1] * (codes.ndim - 1))
        inputs = [self.read(layer.inputs[0]), self.graph.constant(weight, f"{layer.name}.weight")]
        if bias is not None:
            bias = bias if bias_scale is None else bias * bias_scale
            inputs.append(self.graph.constant(bias, f"{layer.name}.bias"))
        return inputs


class ClipWriter(OnGridWriter):
    """A quantized layer's result is named `<layer>.rounded`, though only TIDL will round it."""

    def finish(self, layer: Layer, result: str) -> str:
        if layer.quantizer is None:
            return super().finish(layer, result)
        if clip := layer.separate_clip:
            result = clip.write(self.emit, result)
        scale, low, high, _ = layer.quantizer.grid()
        # The top of the range is one step above the last code.
        clipped = self.emit("Clip", result, float(low * scale), float((high + 1) * scale))
        self.graph.nodes[-1].name = f"{layer.name}/range"
        return self.graph.named(clipped, f"{layer.name}.rounded")
