"""Compiling the main steps for accelerators that the machine does not have."""
