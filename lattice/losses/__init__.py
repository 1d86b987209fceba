"""Sequence losses. Each checks its arguments, builds graphs and scores, and calls the engine."""

from lattice.losses.ctc import CTCLoss, ctc_loss
from lattice.losses.gaussian_ctc import GaussianCTCLoss, gaussian_ctc_loss
from lattice.losses.lfmmi import LFMMILoss, lfmmi_loss
from lattice.losses.rnnt import RNNTLoss, rnnt_loss
from lattice.losses.topology import TopologyLoss, topology_loss

__all__ = [
    "CTCLoss",
    "GaussianCTCLoss",
    "LFMMILoss",
    "RNNTLoss",
    "TopologyLoss",
    "ctc_loss",
    "gaussian_ctc_loss",
    "lfmmi_loss",
    "rnnt_loss",
    "topology_loss",
]
