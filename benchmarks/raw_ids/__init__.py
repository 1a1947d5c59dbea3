"""Training on raw ids. The benchmark `step` runs these as three of its sections."""
