"""Float models in."""
