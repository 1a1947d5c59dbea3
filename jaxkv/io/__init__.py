"""What jaxkv writes to files: checkpoints, exports, and the storage beneath them."""
