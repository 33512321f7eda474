"""The vendor's own `torch_npu` on a CPU, over CANN libraries that compute nothing.

Its schemas, C++ wrappers, allocator, meta functions and graph compilers all run. `build.py` makes the
libraries, `device.py` fills in the values that no kernel computes, and `torchair.py` stops TorchAir where it
would need CANN's graph engine. CANN's own checks do not run, so the limits are those of the stand-in.
"""
