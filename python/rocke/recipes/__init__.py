"""Kernels as files, which C programs and `rocke-replay` build with no Python.

recipes.Recipe.of(kernel, BLOCK=256).save("add.cbor")
recipes.load("add.cbor").lower("gfx942", BLOCK=512)

docs/formats.md describes the files.
"""

from rocke.recipes._bundle import Bundle as Bundle
from rocke.recipes._documents import FinishedKernel as FinishedKernel
from rocke.recipes._documents import Recipe as Recipe
from rocke.recipes._documents import load as load
