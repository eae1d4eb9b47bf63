"""The one training loop, its recipes and its plug-in methods."""
