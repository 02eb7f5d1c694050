"""The planted faults, one module for each area."""
