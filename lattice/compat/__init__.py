"""Other libraries' signatures, mapped onto lattice's losses."""

from lattice.compat import pychain, torchcrf, warp_rnnt

__all__ = ["pychain", "torchcrf", "warp_rnnt"]
