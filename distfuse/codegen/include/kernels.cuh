// What every generated kernel includes.
#pragma once

#include <hardware.cuh>
#include <types.cuh>

#include <math.cuh>
#include <memory.cuh>
#include <random.cuh>
