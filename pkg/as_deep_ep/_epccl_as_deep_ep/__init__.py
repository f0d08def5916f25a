"""Python imports this as it starts. The wheel has the package `deep_ep` in this folder."""

import os
import sys

sys.path.insert(0, os.path.dirname(__file__))
