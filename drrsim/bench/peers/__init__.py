"""Other projectors behind one interface, for comparing speed and results. Each loads when constructed."""

from drrsim.bench.peers.nanodrr import Nanodrr
from drrsim.bench.peers.peer import Peer
from drrsim.bench.peers.plastimatch import Plastimatch
from drrsim.bench.peers.rtk import Rtk

__all__ = ["Nanodrr", "Peer", "Plastimatch", "Rtk"]
