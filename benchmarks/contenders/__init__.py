"""One implementation of the training step for each library, each run in its own process."""
