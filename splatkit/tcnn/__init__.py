"""The modules of tiny-cuda-nn on splatkit's kernels: `import splatkit.tcnn as tcnn`.

They take its JSON configs and lay `params` out as it does.
docs/reference/compatibility.md lists what differs.
"""

from splatkit.tcnn.config import load_config
from splatkit.tcnn.modules import Encoding, Network, NetworkWithInputEncoding, free_temporary_memory

__all__ = [
    "Encoding",
    "Network",
    "NetworkWithInputEncoding",
    "free_temporary_memory",
    "load_config",
]
