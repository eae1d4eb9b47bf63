from pipeline.scenes import scene  # noqa: F401
