"""One module for each subcommand. None imports a framework until it runs."""
