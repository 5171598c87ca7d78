"""Stands for `apex.contrib.bottleneck`."""

from spotweld.apex.contrib.bottleneck.bottleneck import Bottleneck, SpatialBottleneck
from spotweld.apex.contrib.bottleneck.halo_exchangers import (
    HaloExchangerAllGather,
    HaloExchangerNoComm,
    HaloExchangerPeer,
    HaloExchangerSendRecv,
)

__all__ = [
    "Bottleneck",
    "HaloExchangerAllGather",
    "HaloExchangerNoComm",
    "HaloExchangerPeer",
    "HaloExchangerSendRecv",
    "SpatialBottleneck",
]
