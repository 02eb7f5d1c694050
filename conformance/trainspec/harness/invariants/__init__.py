"""What must hold of every run that it applies to. Each invariant is one function, under its requirement's id."""
