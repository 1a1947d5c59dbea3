"""What catching up costs, and what it does for a model's accuracy."""
