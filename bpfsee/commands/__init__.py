"""One thin module for each subcommand, imported on demand."""
