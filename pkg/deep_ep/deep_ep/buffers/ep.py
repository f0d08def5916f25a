from epccl.deep_ep import EPBuffer, EPHandle

__all__ = ["EPBuffer", "EPHandle"]
