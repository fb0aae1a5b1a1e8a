// Every GPU kernel. nvcc compiles this file for the cards, and a C++ compiler for the emulator.

#include "attention.cuh"
#include "fp8.cuh"
#include "int8.cuh"
#include "probe.cuh"
#include "rows.cuh"
#include "sample.cuh"
