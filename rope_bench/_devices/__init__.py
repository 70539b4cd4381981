"""Where tensors live and kernels run. This module is all that the parent process knows of devices."""

# torch's name for each kind, the preferred first. A module of that name here has its `DEVICE` class.
KINDS = ("cuda", "cpu")
GPU = KINDS[0]
HOST_TIMER, GRAPH_TIMER, EVENT_TIMER = "host-clock", "cuda-graph", "cuda-events"
