"""One writer for each way in which a file spells quantization."""
