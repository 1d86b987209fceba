"""Speed and memory, measured beside the peers. Run these from the root, with `python -m`."""
