"""A training step on a CPU: beside other libraries, and beside other forms of itself."""
