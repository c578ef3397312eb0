"""Kernel families, under the names that rocKE programs use."""

from rocke.instances.common.gemm_universal import DataSpec as DataSpec
from rocke.instances.common.gemm_universal import TileSpec as TileSpec
from rocke.instances.common.gemm_universal import TraitSpec as TraitSpec
from rocke.instances.common.gemm_universal import UniversalGemmSpec as UniversalGemmSpec
from rocke.instances.common.gemm_universal import build_universal_gemm as build_universal_gemm
