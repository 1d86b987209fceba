"""Sequence losses. Each checks its arguments, builds graphs and scores, and calls the engine."""

from lattice.losses.ctc import CTCLoss, ctc_loss
from lattice.losses.durations import MultiBlankRNNTLoss, TDTLoss, multi_blank_rnnt_loss, tdt_loss
from lattice.losses.gaussian_ctc import GaussianCTCLoss, gaussian_ctc_loss
from lattice.losses.joint_rnnt import JointRNNTLoss, joint_rnnt_loss
from lattice.losses.lfmmi import LFMMILoss, lfmmi_loss
from lattice.losses.pruned_rnnt import PrunedRNNTLoss, pruned_rnnt_loss
from lattice.losses.ranges import gather_ranges
from lattice.losses.rnnt import RNNTLoss, rnnt_loss
from lattice.losses.simple_rnnt import SimpleRNNTLoss, simple_rnnt_loss
from lattice.losses.topology import TopologyLoss, topology_loss

__all__ = [
    "CTCLoss",
    "GaussianCTCLoss",
    "JointRNNTLoss",
    "LFMMILoss",
    "MultiBlankRNNTLoss",
    "PrunedRNNTLoss",
    "RNNTLoss",
    "SimpleRNNTLoss",
    "TDTLoss",
    "TopologyLoss",
    "ctc_loss",
    "gather_ranges",
    "gaussian_ctc_loss",
    "joint_rnnt_loss",
    "lfmmi_loss",
    "multi_blank_rnnt_loss",
    "pruned_rnnt_loss",
    "rnnt_loss",
    "simple_rnnt_loss",
    "tdt_loss",
    "topology_loss",
]
