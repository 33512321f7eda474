"""A strict `torch_npu` on the CPU: each operator's documented formula, its limits, and its traps.

It raises where the device would, and where the device would silently give wrong numbers, so does it.
"""

import importlib.machinery
import types

from tests.support.npu_stand_in.attention import Attention
from tests.support.npu_stand_in.delta import Delta
from tests.support.npu_stand_in.quantized import Quantized
from tests.support.npu_stand_in.rotary import Rotary
from tests.support.npu_stand_in.routing import Routing
from tests.support.npu_stand_in.sparse import Sparse
from tests.support.npu_stand_in.tensors import Tensors

SOC_VERSIONS = {"910": 104, "310P": 202, "A2": 223, "310B": 240, "A3": 256, "950": 260, "future": 300}


class StandIn(Rotary, Attention, Sparse, Delta, Tensors, Quantized, Routing):
    """The newest instance is the one behind `module`: Dynamo imports a name only once per process."""

    module = types.ModuleType("torch_npu")
    module.__spec__ = importlib.machinery.ModuleSpec("torch_npu", None)

    def __init__(self, chip, **options):
        super().__init__(chip, **options)
        self.module.npu = types.SimpleNamespace(get_soc_version=lambda: SOC_VERSIONS[chip])
        for name in dir(self):
            if name.lstrip("_").startswith("npu_"):
                setattr(self.module, name, getattr(self, name))
