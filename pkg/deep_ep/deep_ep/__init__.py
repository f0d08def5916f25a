"""epccl.deep_ep, under the name that frameworks import."""

from epccl.deep_ep import *  # noqa: F403
from epccl.deep_ep import __version__ as __version__

from . import utils as utils
