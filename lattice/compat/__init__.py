"""Other libraries' signatures, mapped onto lattice's losses."""

from lattice.compat import pychain, warp_rnnt

__all__ = ["pychain", "warp_rnnt"]
