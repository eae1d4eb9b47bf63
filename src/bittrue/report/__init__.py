"""The HTML pages: of a run, of runs side by side, and of an analysis."""
