"""What a module has worked out about its members is dropped whenever an attribute is assigned.

Assignments are rare once a model runs, so they all clear one table, and a step checks them with one lookup.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

UNTIL_EDITED: WeakKeyDictionary[nn.Module, Any] = WeakKeyDictionary()


def note_edit() -> None:
    if not torch.compiler.is_compiling() and UNTIL_EDITED:
        UNTIL_EDITED.clear()
