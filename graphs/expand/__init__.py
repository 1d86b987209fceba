"""From a `Topology` and its units to graphs of states."""
