"""Other libraries' signatures, mapped onto lattice's losses."""

from lattice.compat import k2, pychain, torchcrf, transformers, warp_rnnt

__all__ = ["k2", "pychain", "torchcrf", "transformers", "warp_rnnt"]
