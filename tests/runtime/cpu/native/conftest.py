import torch._inductor.config  # noqa: F401  (it reads CXX once, and these tests change that)
