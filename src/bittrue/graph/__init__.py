"""Capture, fusion, placement, the quantized layers and the checkpoint format."""
