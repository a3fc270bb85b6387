// The header that every generated kernel includes. A kernel that uses mbarriers or TMA also
// includes pipelines.cuh, a matmul includes matmul.cuh or skinny.cuh, and attention includes
// attention.cuh. One that uses peer memory includes peer.cuh, and a scan or a sort scan_sort.cuh.
//
// All inline PTX is in hardware.cuh, pipelines.cuh, tensor_cores.cuh and peer_memory.cuh. The
// emulator replaces those with the headers of the same names in host/, and shares the rest.
#pragma once

#include <hardware.cuh>
#include <types.cuh>

#include <math.cuh>
#include <memory.cuh>
#include <random.cuh>
