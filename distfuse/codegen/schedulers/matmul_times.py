"""How long a matrix product would take, with each choice of tiles and by cuBLAS.

Times are in microseconds. The constants are fitted to an H100; `benchmarks/matmul.py` checks them.
"""

from __future__ import annotations

from typing import NamedTuple

from distfuse.codegen.domain import Domain
from distfuse.codegen.gpu import WARP, GpuSpec
from distfuse.codegen.matrices import PANEL
from distfuse.codegen.schedulers.matmul import MatmulParams, candidates, finishers
from distfuse.ir.guards import current

_START = 4.0


class Estimate(NamedTuple):
    time: float
    params: MatmulParams


def fastest(domain: Domain, gpu: GpuSpec) -> Estimate:
    assert domain.products
    choices = candidates(domain.products, gpu)
    return min((Estimate(_time(domain, gpu, x), x) for x in choices), key=lambda x: x.time)


def _time(domain: Domain, gpu: GpuSpec, params: MatmulParams) -> float:
    p = domain.products
    assert p
    (down, across), width = params.cluster, params.columns * len(p.results)
    blocks = current(p.batches) * down * across * params.parts
    blocks *= -(-current(p.rows) // (params.rows * down))
    blocks *= -(-current(p.columns) // (params.columns * across))
    steps = -(-current(p.depth) // (PANEL * params.parts))
    step = params.rows * width / 48e3 + (params.rows / across + width / down) / 4e3
    finish = (
        params.rows * params.columns * len(domain.elements) / 8e4 * 7 * WARP / finishers(p, params)
    )
    turns = -(-blocks // gpu.multiprocessors)
    return _START + turns * max(steps * step + 0.5, finish) + finish + 3 * (params.parts - 1)
