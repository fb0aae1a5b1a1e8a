// What the fake libraries share: contexts, memory and streams. libcuda holds them.
//
// Work is queued and runs only when the host waits for it, so a missing wait shows as a wrong result.
// A breach of NVIDIA's documents is refused with their error code, and explained on standard error.
#pragma once

#include <cuda.h>

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "state.h"

// Gives null, or what went wrong on the card.
using Work = std::function<const char*()>;

struct CUctx_st {
    size_t memory_bytes;
    std::atomic<size_t> used_bytes{0};
    // After a fault on the card, every call fails until the process ends.
    std::atomic<CUresult> fault{CUDA_SUCCESS};
};

struct CUstream_st {
    CUcontext context;
    std::vector<Work> queued{}, captured{};
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
};

#define TRY(call) \
    if (const auto failure = (call)) return failure

template <typename Code>
Code refuse(Code code, const char* why) {
    fprintf(stderr, "fake CUDA refuses: %s\n", why);
    return code;
}

// Counts an event in the file `calls`, if a test has made one.
void note(const std::string& event);

int capability();
CUcontext current_context();
// Whether this thread may use that context now, or any context if it is null.
CUresult enter(CUcontext context = nullptr);
CUresult enter(CUstream stream);

// Whether the range lies in one live allocation of the current context.
bool is_on_card(const void* start, size_t bytes);

CUresult enqueue(CUstream stream, Work work);
// For a call that no capture may contain. It invalidates the stream's, if there is one.
CUresult outside_capture(CUstream stream, const char* why);
// For a call, such as an allocation, that only a relaxed capture allows beside it.
CUresult outside_strict_capture(const char* why);

// In launch.cpp.
struct Kernel {
    // A letter for each parameter: pointer, int or float.
    std::string signature;
    std::function<void(void**)> call;
};
struct Grid {
    unsigned x, y, z, threads, shared_bytes;
};
const Kernel* find_kernel(const std::string& name);
const char* emulate(const Kernel& kernel, Grid grid, void** arguments);
