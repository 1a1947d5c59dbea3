"""Starting the workers of a job on this machine: `python -m jaxkv.launch -n N script.py`."""
