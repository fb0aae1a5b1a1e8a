// Every GPU kernel. nvcc compiles this file for the cards, and a C++ compiler for the emulator.

#include "attention.cuh"
#include "experts.cuh"
#include "fp8.cuh"
#include "heads.cuh"
#include "pooling.cuh"
#include "probe.cuh"
#include "product.cuh"
#include "recurrence.cuh"
#include "rows.cuh"
#include "sample.cuh"
