"""Who packs. Every device does all of it."""

from te_plugin.ops import ffi
from te_plugin.ops.dimensions import on_every_device
from te_plugin.ops.dispatch import Op
from te_plugin.ops.pack import cuda, reference

PACK = Op("pack", [ffi.kernel("te_copies", cuda.pack)], reference.pack, on_every_device)
UNPACK = Op("unpack", [ffi.kernel("te_copies", cuda.unpack)], reference.unpack, on_every_device)
