// The header that every generated kernel includes. A kernel that uses mbarriers or TMA also
// includes pipelines.cuh, a matmul includes matmul.cuh, and attention includes attention.cuh.
//
// All inline PTX is in hardware.cuh, pipelines.cuh and tensor_cores.cuh. The emulator replaces
// those three with the host emulation headers of the same names in host/, and shares the rest.
#pragma once

#include <hardware.cuh>
#include <types.cuh>

#include <math.cuh>
#include <memory.cuh>
#include <random.cuh>
