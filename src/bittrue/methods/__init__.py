"""Published training methods, each a plug-in on the one loop."""
