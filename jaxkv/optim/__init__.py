"""Optimizers for any mix of dense and row-sparse gradients."""
