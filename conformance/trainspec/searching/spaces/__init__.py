"""What a search draws from, for each kind of target."""
