// For AMD's GPUs these are the library's own, so the tests cover them.
#pragma once

#include "arch/cdna/warps.cuh"
