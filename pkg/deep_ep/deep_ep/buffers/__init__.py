"""Where DeepEP 2 keeps its buffers."""
