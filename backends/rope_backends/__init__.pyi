from ._frequencies import pack_frequencies as pack_frequencies
from ._patching.models import patch as patch
from ._patching.models import patched_layers as patched_layers
from ._patching.models import unpatch as unpatch
from ._portable import rotate as rotate
from ._portable import rotate_fused as rotate_fused
