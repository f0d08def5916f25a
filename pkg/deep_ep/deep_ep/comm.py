from epccl.deep_ep.comm import *  # noqa: F403
