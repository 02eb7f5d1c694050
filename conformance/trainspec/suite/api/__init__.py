"""Requirements on graph-mode functions, called directly."""
