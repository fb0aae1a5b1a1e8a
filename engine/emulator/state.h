// How a test tells the fake libraries what to be. The file `state`, in the libraries' folder, holds
// pairs of a name and a number. The first of a name counts, and the file is read at every use.
//
//   capability  90 for 9.0, the default         driver          13000 for 13.0, the default
//   cards       how many, 2 by default          mig             the card is a MIG slice
//   lost        the card has left the bus       bad_kernel      rms_norm does nothing
//   allocation_mib  larger allocations fail     blas_memory     cuBLAS runs out of memory
//   capture     captures are invalidated        graph_memory    a graph can't be instantiated
//   replay      graphs skip their first node    batch_variant   a product's sums depend on their column
//   no_outer_scales  cuBLASLt has no kernel with a scale for each row
//
// nvml.c has more.
#pragma once

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static inline FILE* open_beside_library(const char* name, const char* mode) {
    Dl_info library;
    dladdr((void*)open_beside_library, &library);
    char path[4096];
    snprintf(path, sizeof path, "%.*s/%s", (int)(strrchr(library.dli_fname, '/') - library.dli_fname),
             library.dli_fname, name);
    return fopen(path, mode);
}

static inline double state_or(const char* wanted, double absent) {
    char name[32];
    double value, found = absent;
    FILE* file = open_beside_library("state", "r");
    while (file && fscanf(file, "%31s %lf", name, &value) == 2)
        if (!strcmp(name, wanted)) {
            found = value;
            break;
        }
    if (file) fclose(file);
    return found;
}

static inline int is_staged(const char* name) { return state_or(name, 0) > 0; }
