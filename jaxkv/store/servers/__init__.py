"""Parameter servers, on Ray."""
