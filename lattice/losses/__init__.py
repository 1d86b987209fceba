"""Sequence losses. Each checks its arguments, builds graphs and scores, and calls the engine."""

from lattice.losses.ctc import CTCLoss, ctc_loss
from lattice.losses.gaussian_ctc import GaussianCTCLoss, gaussian_ctc_loss
from lattice.losses.lfmmi import LFMMILoss, lfmmi_loss
from lattice.losses.linear.loss import LinearCTCLoss, linear_ctc_loss
from lattice.losses.topology import TopologyLoss, topology_loss
from lattice.losses.transducer.durations import (
    MultiBlankRNNTLoss,
    TDTLoss,
    multi_blank_rnnt_loss,
    tdt_loss,
)
from lattice.losses.transducer.joint.loss import JointRNNTLoss, joint_rnnt_loss
from lattice.losses.transducer.pruned import PrunedRNNTLoss, pruned_rnnt_loss
from lattice.losses.transducer.ranges import gather_ranges
from lattice.losses.transducer.rnnt import RNNTLoss, rnnt_loss
from lattice.losses.transducer.simple import SimpleRNNTLoss, simple_rnnt_loss
from lattice.losses.warping import SoftDTWLoss, soft_dtw

__all__ = [
    "CTCLoss",
    "GaussianCTCLoss",
    "JointRNNTLoss",
    "LFMMILoss",
    "LinearCTCLoss",
    "MultiBlankRNNTLoss",
    "PrunedRNNTLoss",
    "RNNTLoss",
    "SimpleRNNTLoss",
    "SoftDTWLoss",
    "TDTLoss",
    "TopologyLoss",
    "ctc_loss",
    "gather_ranges",
    "gaussian_ctc_loss",
    "joint_rnnt_loss",
    "lfmmi_loss",
    "linear_ctc_loss",
    "multi_blank_rnnt_loss",
    "pruned_rnnt_loss",
    "rnnt_loss",
    "simple_rnnt_loss",
    "soft_dtw",
    "tdt_loss",
    "topology_loss",
]
